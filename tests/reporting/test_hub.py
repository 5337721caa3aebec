"""What reaches the Hub, what the card says, and how its data sets are read. A stand-in plays its client."""

import atexit
import contextlib
import io
import re
import shutil
import time
from functools import partial
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
import transformers

from tests.helpers import faults, plain, tiny, zoo
from tests.helpers.launch import ROOT, SAMPLES, alone, contents, read, results, script, spawn
from tools.events import read_events

pytestmark = pytest.mark.cpu
TRAIN = "--do_train --do_eval --max_steps 4 --save_steps 2"
PUSH = f"{TRAIN} --push_to_hub --hub_model_id me/mine"


def stand_in_for_uploads(folder, seconds=0, fails=False):
    """Each upload is copied into a folder of its own."""

    def upload_folder(self, *, folder_path, **_):
        time.sleep(seconds)
        if fails:
            raise OSError("the hub is down")
        shutil.copytree(folder_path, folder / str(len(list(folder.glob("*")))))

    huggingface_hub.HfApi.create_repo = lambda self, name, **_: SimpleNamespace(repo_id=name)
    huggingface_hub.HfApi.auth_check = lambda *_, **__: None
    huggingface_hub.HfApi.upload_folder = upload_folder


@pytest.mark.parametrize(
    ("task", "extra"),
    [
        ("glue", f"--do_predict --test_file {SAMPLES}/reviews_dev.csv"),
        ("glue", "--use_peft --hub_strategy checkpoint"),
        ("qa", "--hub_strategy all_checkpoints"),
        ("clm", "--hub_strategy end"),
    ],
)
def test_no_row_and_no_local_path_is_sent(flags, models, tmp_path, task, extra):
    out, hub = tmp_path / "out", tmp_path / "hub"
    out.mkdir()
    (out / "README.md").write_text("my own notes")
    command = f"{flags(task)} {PUSH} --eval_strategy steps --eval_steps 2 {extra} --output_dir {out}"
    script(task, command, 2, before=partial(stand_in_for_uploads, hub)).ok()
    for path, data in contents(hub).items():
        assert (
            not re.search(rb"my own notes|worst_mistakes|confusion", data) and "predictions" not in path.name
        )
        assert "checkpoint" in str(path) or not any(
            str(place).encode() in data for place in (tmp_path.parent, ROOT)
        )
    assert any("checkpoint" in str(path) for path in contents(hub)) == ("checkpoint" in extra)
    assert (len(list(hub.iterdir())) == 1) == extra.endswith("end")

    last = max(hub.iterdir())
    model = {"config.json", "model.safetensors"} | ({"generation_config.json"} if task == "clm" else set())
    if "peft" in extra:
        model = {"adapter_config.json", "adapter_model.safetensors", "task_config.json"}
    names = {
        path.name for path in last.iterdir() if not path.name.endswith(("_results.json", "_intervals.json"))
    }
    assert names == model | {"README.md", "runs", "tokenizer.json", "tokenizer_config.json"}
    assert results(last) == results(out) and read_events(last)["eval/loss"] == read_events(out)["eval/loss"]
    assert not list(out.glob(".partial-*"))
    if "peft" not in extra:
        assert plain.gap(plain.load(last, task), plain.load(out, task)) == 0


def test_a_slow_upload_outlasts_the_time_out_and_a_failed_one_loses_nothing(flags, tmp_path):
    command = f"{flags('glue')} {PUSH} --hub_strategy end --ddp_timeout 3 --output_dir {tmp_path}/out"
    job = script("glue", command, 2, before=partial(stand_in_for_uploads, tmp_path / "hub", fails=True))
    job.refused("the hub is down", "Run the same command")
    scores = results(tmp_path / "out")
    log = script("glue", command, 2, before=partial(stand_in_for_uploads, tmp_path / "hub", 5)).ok().log
    assert "checkpoint-4" in log and results(tmp_path / "hub/0") == scores


def run_snippet(folder):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names := {})
    return printed.getvalue().strip(), plain.loss(names["model"], folder, folder.name).item()


@pytest.mark.parametrize("extra", ["", "--use_peft"])
@pytest.mark.parametrize(("kind", "task"), [("bert", "glue"), ("llama", "qa"), ("gpt2", "clm")])
def test_the_card_has_the_facts_and_its_snippet_runs_the_trained_model(tmp_path, kind, task, extra):
    base, out = zoo.save(tmp_path / "base", kind, "clm" if task != "glue" else None), tmp_path / task
    data = plain.write_data(tmp_path / "my-rows.jsonl", task)
    script(
        task, f"--model_name_or_path {base} {data} {plain.STEPS} --do_eval {extra} --output_dir {out}"
    ).ok()
    card, loss = huggingface_hub.ModelCard.load(out / "README.md"), results(out)["eval_loss"]
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["loss"] == loss
    length = {"glue": 128, "qa": 120, "clm": plain.BLOCK}[task]
    for words in ("my-rows.jsonl", f"{length} tokens", "learning_rate | 0.05"):
        assert words in card.text
    assert ("negative, positive" in card.text) == (task == "glue")
    assert card.data.base_model is None and str(tmp_path) not in card.content
    printed, its_loss = alone(run_snippet, out)
    assert printed and its_loss == pytest.approx(loss, abs=1e-5)


def stand_in_for_a_stream(commit="a" * 40, fault=None, size=None):
    """An endless stream, which may claim a size. Returns what was asked and read."""
    seen = []

    def rows():
        for number in range(10**9):
            seen.append(number)
            yield {"text": f"Day {number}. The sea is calm."}

    def load_dataset(name, config, revision, **_):
        seen.append((name, revision))
        stream = datasets.IterableDataset.from_generator(rows)
        stream.info.splits = {"train": datasets.SplitInfo("train", num_examples=size)} if size else None
        return {"train": stream}

    def dataset_info(self, name, revision, **_):
        seen.append(revision)
        return SimpleNamespace(sha=commit)

    datasets.load_dataset, huggingface_hub.HfApi.dataset_info = load_dataset, dataset_info
    if fault:
        faults.at_step(3, fault)
    return seen


def test_a_stream_is_pinned_to_its_commit_and_never_read_through(models, tmp_path):
    data = "--dataset_name wikitext --dataset_revision v2 --streaming --block_size 64"
    data += " --train_sampling_strategy sequential"
    command = f"--model_name_or_path {models}/gpt2 {data} {TRAIN} --output_dir out"
    (tmp_path / "wikitext").mkdir()
    script("clm", command, before=partial(stand_in_for_a_stream, fault=faults.kill), cwd=tmp_path)
    script("clm", command, before=partial(stand_in_for_a_stream, "b" * 40), cwd=tmp_path).refused(
        "dataset_commit was"
    )
    (seen,) = script("clm", command, before=stand_in_for_a_stream, cwd=tmp_path).ok().values
    assert seen[:2] == ["v2", ("Salesforce/wikitext", "a" * 40)] and max(seen[2:]) < 4000
    assert results(tmp_path / "out")["eval_samples"] == 1000
    assert read(tmp_path / "out/run_record.json")["data"]["dataset_commit"] == "a" * 40
    assert huggingface_hub.ModelCard.load(tmp_path / "out/README.md").data.datasets == ["Salesforce/wikitext"]


def test_a_stream_that_knows_its_size_holds_out_few_rows(models, tmp_path):
    data = "--dataset_name wikitext --streaming --block_size 64 --train_sampling_strategy sequential"
    command = f"--model_name_or_path {models}/gpt2 {data} {TRAIN} --output_dir {tmp_path}"
    (seen,) = script("clm", command, before=partial(stand_in_for_a_stream, size=100_000)).ok().values
    assert results(tmp_path)["eval_samples"] == 1000 and max(seen[2:]) < 4000


def listen_as_wandb_and_mlflow_do():
    heard = {"wandb": [], "mlflow": []}

    class Mlflow(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard[type(self).__name__.lower()] += logs

    class Wandb(Mlflow):
        def on_predict(self, args, state, control, metrics, **_):
            heard["wandb"] += metrics

    transformers.trainer.DEFAULT_CALLBACKS += [Wandb, Mlflow]
    return heard


def test_callbacks_get_each_final_score_once_and_under_its_own_name(models, tmp_path):
    for kind in ("matched", "mismatched"):
        (tmp_path / f"dev_{kind}.tsv").write_text("sentence1\tsentence2\tgold_label\na\tb\tneutral\n")
    command = f"--model_name_or_path {models}/bert --allow_random_head --task_name mnli --data_dir {tmp_path}"
    job = script(
        "glue", f"{command} --do_eval --output_dir {tmp_path}/out", before=listen_as_wandb_and_mlflow_do
    )
    for keys in job.ok().values[0].values():
        assert [key for key in keys if "accuracy" in key] == ["eval_accuracy", "eval_accuracy_mm"]


def push_from_my_script(folder, in_job, fails):
    stand_in_for_uploads(folder / "hub", fails=fails)
    settings = {"push_to_hub": True, "hub_strategy": "end", "max_steps": 1}
    trainer = tiny.trainer(folder / "out", trainer={"train_dataset": tiny.rows(4)}, **settings)
    with trainer.job() if in_job else contextlib.nullcontext():
        trainer.train_and_save()
    atexit._run_exitfuncs()  # a forked process would skip them


@pytest.mark.parametrize("in_job", [True, False])
def test_a_script_of_your_own_uploads_its_model_or_fails(tmp_path, in_job):
    spawn(2, push_from_my_script, tmp_path / "a", in_job, False).ok()
    assert (tmp_path / "a/hub/0/model.safetensors").exists()
    job = spawn(1, push_from_my_script, tmp_path / "b", in_job, True)
    assert job.codes == [1] and "the hub is down" in job.log


def upload_slowly_and_lose_a_rank(folder):
    stand_in_for_uploads(folder, seconds=100)
    faults.at_step(3, faults.kill, 1)


def test_a_job_that_fails_does_not_wait_for_its_uploads(flags, tmp_path):
    before = partial(upload_slowly_and_lose_a_rank, tmp_path)
    assert (
        script("glue", f"{flags('glue')} {PUSH} --output_dir {tmp_path}", 2, before=before).seconds_apart < 30
    )


def test_the_last_checkpoint_is_sent_and_the_card_names_the_scored_file(flags, tmp_path):
    command = f"{flags('glue')} {PUSH} --save_steps 1 --hub_strategy checkpoint --output_dir {tmp_path}/out"
    script("glue", command, before=partial(stand_in_for_uploads, tmp_path / "hub", 1)).ok()
    assert read(max(tmp_path.glob("hub/*/last-checkpoint")) / "trainer_state.json")["global_step"] == 4
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert {result.dataset_name for result in card.data.eval_results} == {"reviews_dev.csv"}
    assert "| step |" not in card.text
