"""A folder has one writer and describes one model, and the old goes only when the new exists."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import transformers

from tests.helpers import faults
from tests.helpers.launch import SAMPLES, contents, read, results, script, weight_gap

pytestmark = pytest.mark.cpu
KILL = partial(faults.at_step, 3, faults.kill)


def earlier(tmp_path):
    return sorted((tmp_path / "out/earlier").iterdir())


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (2, 2)])
def test_a_second_job_is_refused_and_told_who_holds_the_folder(train, flags, tmp_path, ranks, nodes):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(
            train,
            ranks=ranks,
            nodes=nodes,
            before=partial(faults.at_step, 3, partial(faults.pause, tmp_path)),
        )
        faults.wait_for(tmp_path / "paused")
        try:
            before = contents(tmp_path / "out")
            job = train("--overwrite_output_dir", ranks=ranks).refused("Another job", "run_glue.py, process")
            assert "rows in" not in job.log  # it has not even read the data
            script("clm", f"{flags('clm')} --do_eval --output_dir {tmp_path}/out").refused("Another job")
            assert contents(tmp_path / "out") == before
        finally:
            (tmp_path / "go on").touch()
        first.result().ok()


def test_a_killed_jobs_loader_workers_do_not_hold_its_lock(train):
    assert train("--dataloader_num_workers 1", before=KILL).codes == [-9]
    assert "resuming from" in train().ok().log


def test_an_overwritten_model_is_kept_until_the_new_one_is_saved(train, tmp_path):
    out = tmp_path / "out"
    train("--do_eval").ok()
    shutil.copytree(out, tmp_path / "old")
    again = "--overwrite_output_dir --learning_rate 0.1"
    job = train(again, before=KILL)
    (kept,) = earlier(tmp_path)
    assert str(kept) in job.log
    old = {name: data for name, data in contents(tmp_path / "old").items() if name.name[0] != "."}
    assert old.items() <= contents(kept).items()
    assert not (out / "model.safetensors").exists() and not (out / "all_results.json").exists()

    assert "resuming from" in train(again).ok().log
    assert weight_gap(out, tmp_path / "old") > 0
    assert earlier(tmp_path) == [kept] and not list(kept.rglob("*.safetensors"))
    assert results(kept) == results(tmp_path / "old") and read(kept / "run_record.json")["finished"]


def kill_at_a_change(number):
    """Die before the `number`th rename, link or deletion in the output folder."""
    import sys

    left = [number]

    def watch(event, arguments):
        if event in ("os.rename", "os.link", "os.remove") and "/out/" in str(arguments[0]):
            left[0] -= 1
            if not left[0]:
                faults.kill()

    sys.addaudithook(watch)
    return left


@pytest.fixture(scope="module")
def old_and_new(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overwriting")
    command = f"{flags('glue', dropout=True)} --do_train --do_eval --max_steps 4 --save_steps 2"
    command += " --overwrite_output_dir"
    script("glue", f"{command} --output_dir {folder}/old").ok()
    command += " --learning_rate 0.01"
    shutil.copytree(folder / "old", folder / "out")
    (left,) = (
        script("glue", f"{command} --output_dir {folder}/out", before=partial(kill_at_a_change, 0))
        .ok()
        .values
    )
    return command, folder / "old", folder / "out", -left[0]


MOMENTS = random.Random(0).sample(range(1, 100), 20)  # in percent of the changes that the run makes


@pytest.mark.parametrize(
    "moment", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(MOMENTS)]
)
def test_a_kill_while_overwriting_leaves_the_old_model_or_the_new(old_and_new, tmp_path, moment):
    (command, old, new, changes), out = old_and_new, tmp_path / "out"
    shutil.copytree(old, out)
    assert script(
        "glue", f"{command} --output_dir {out}", before=partial(kill_at_a_change, 1 + moment * changes // 100)
    ).codes == [-9]
    needed = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    whole = [
        folder for folder in (out, *out.glob("earlier/*")) if all((folder / name).exists() for name in needed)
    ]
    assert whole and all(0 in (weight_gap(folder, old), weight_gap(folder, new)) for folder in whole)
    script("glue", f"{command} --output_dir {out}").ok()
    assert weight_gap(out, new) == 0 and results(out) == results(new)
    assert not [*out.glob("earlier/**/*.safetensors"), *out.glob(".partial-*")]


def test_an_adapter_is_not_trained_over(train, tmp_path):
    train("--use_peft").ok()
    before = contents(tmp_path / "out")
    train(f"--model_name_or_path {tmp_path}/out --overwrite_output_dir").refused("would delete")
    assert contents(tmp_path / "out") == before


def test_other_peoples_files_are_moved_aside_and_never_destroyed(train, tmp_path):
    theirs = {"adapter_config.json": "{}", "adapter_model.safetensors": "weights", "config.json": "mine"}
    (tmp_path / "out").mkdir()
    for name, text in theirs.items():
        (tmp_path / "out" / name).write_text(text)
    for _ in range(2):
        train("--overwrite_output_dir").ok()
    assert {name: (earlier(tmp_path)[0] / name).read_text() for name in theirs} == theirs
    assert not list((tmp_path / "out").glob("adapter*"))
    transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")


def test_a_baselines_results_do_not_stay_beside_a_trained_model(train, flags, tmp_path):
    baseline = f"{flags('glue')} --allow_random_head --do_predict --test_file {SAMPLES}/reviews_dev.csv"
    script("glue", f"{baseline} --labels negative,positive --output_dir {tmp_path}/out").ok()
    before = results(tmp_path / "out")
    log = train("--do_eval").ok().log
    (kept,) = earlier(tmp_path)
    assert str(kept) in log and results(kept) == before and "predict_accuracy" in before
    assert {"predict_results.txt", "eval_record.json", "eval_settings.json"} <= {
        p.name for p in kept.iterdir()
    }
    assert not list((tmp_path / "out").glob("predict*")) and "predict_accuracy" not in results(
        tmp_path / "out"
    )


def test_a_second_evaluation_keeps_the_first_and_each_its_record(train, flags, tmp_path):
    out = tmp_path / "out"
    train("--do_eval").ok()
    first, predictions = results(out), (out / "eval_predictions.jsonl").read_text()
    own = f"{flags('glue', out)} --output_dir {out}"
    script("glue", f"{own} --do_eval --max_eval_samples 3").ok()
    (kept,) = earlier(tmp_path)
    assert results(kept) == first and (kept / "eval_predictions.jsonl").read_text() == predictions
    assert (kept / "run_record.json").exists()
    assert (results(out)["eval_samples"], results(out)["train_loss"]) == (3, first["train_loss"])

    script("glue", f"{own} --do_predict --test_file {SAMPLES}/reviews_dev.csv").ok()
    assert earlier(tmp_path) == [kept] and {"train_loss", "eval_loss", "predict_loss"} <= results(out).keys()
    assert read(out / "eval_record.json")["kept"]["eval"]["settings"]["max_eval_samples"] == 3


def test_two_models_scores_never_share_the_default_folder(flags, models, tmp_path):
    classifier = f"{flags('glue', models / 'sentiment')} --do_predict --test_file {SAMPLES}/reviews_dev.csv"
    script("glue", classifier, cwd=tmp_path).ok()
    script("clm", f"{flags('clm')} --do_eval", cwd=tmp_path).ok()
    out = tmp_path / "trainer_output"
    assert results(out) == results(out, "eval")
    assert "predict_accuracy" in results(next((out / "earlier").iterdir()))


def test_a_run_does_not_start_from_the_kept_model_that_it_would_delete(train, tmp_path):
    train().ok()
    train("--seed 1 --overwrite_output_dir", before=partial(faults.at_step, 1, faults.kill))
    train(f"--model_name_or_path {earlier(tmp_path)[0]}").refused("would delete")


def test_a_run_that_goes_on_with_changes_moves_the_old_scores_away(train, tmp_path):
    train(f"--do_eval --do_predict --test_file {SAMPLES}/reviews_dev.csv").ok()
    record = tmp_path / "out/run_record.json"
    record.write_text(
        record.read_text().replace('"finished": true', '"finished": false')
    )  # as after a late kill
    train("--max_steps 3 --resume_from_checkpoint true").refused("past the end")
    train("--max_steps 6 --resume_from_checkpoint true").ok()
    assert "eval_loss" not in results(tmp_path / "out") and "eval_loss" in results(earlier(tmp_path)[0])
