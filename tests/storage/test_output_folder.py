"""What goes into the output folder, and what may never be lost from it."""

import html
import json
import re
import shutil
import sys
from functools import partial

import pytest
import transformers
import yaml

from tests.helpers import faults, tiny
from tests.helpers.launch import SAMPLES, contents, read, results, script, weight_gap
from tools.events import read_events

SECRET = "hf_NotARealTokenButStillSecret"


def test_a_finished_run_is_refused_and_overwriting_spares_the_users_files(train, tmp_path):
    out = tmp_path / "out"
    (out / "runs").mkdir(parents=True)
    mine = [out / "README.md", out / "notes.json", out / "runs" / "mine.txt"]
    for path in mine:
        path.write_text("mine")
    train("--do_eval").ok()
    before = contents(out)
    train().refused("holds a finished run", "--overwrite_output_dir")
    assert contents(out) == before
    train("--overwrite_output_dir --max_steps 1").ok()
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-1"]
    assert not (out / "eval_results.json").exists()
    assert "eval/loss" not in read_events(out)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert (out / "MODEL_CARD.md").exists()


def test_an_unfinished_run_with_other_settings_or_data_is_refused(train, tmp_path):
    data = tmp_path / "train.csv"
    shutil.copy(SAMPLES / "reviews_train.csv", data)
    train(before=partial(faults.at_step, 3, faults.kill))
    train("--learning_rate 0.1").refused("learning_rate was 5e-05, now 0.1")
    train("--gradient_accumulation_steps 2").refused("global_batch_size was 8, now 16")
    train("--max_seq_length 9").refused("max_seq_length was 128, now 9")
    data.write_text(data.read_text().replace("kettle", "camera"))
    train(f"--train_file {data}").refused("the train data differs")
    shutil.copy(SAMPLES / "reviews_train.csv", data)
    assert "resuming from" in train(f"--train_file {data} --logging_steps 1 --report_to none").ok().log


def test_checkpoints_with_no_optimiser_are_not_resumed(train):
    train("--save_only_model", before=partial(faults.at_step, 3, faults.kill))
    train("--save_only_model").refused("cannot be resumed")


def test_another_programs_model_is_refused_and_its_checkpoints_are_kept(train, models, tmp_path):
    shutil.copytree(models / "sentiment", tmp_path / "out" / "checkpoint-2")
    train().refused("a model from another program")
    train("--overwrite_output_dir").ok()
    (kept,) = (tmp_path / "out").glob("checkpoint-2.superseded-*")
    assert weight_gap(kept, models / "sentiment") == 0


def test_a_model_is_evaluated_into_its_own_folder_but_not_trained_over(train, flags, tmp_path):
    out = tmp_path / "out"
    train().ok()
    script("glue", f"{flags('glue', out)} --do_eval --output_dir {out}").ok()
    assert {"train_loss", "eval_loss"} <= results(out).keys()
    assert read(out / "trainer_state.json")["global_step"] == 4
    train(f"--model_name_or_path {out} --overwrite_output_dir").refused("would delete")


@pytest.mark.parametrize(
    ("task", "auto", "keys"),
    [
        ("glue", "SequenceClassification", {"accuracy", "macro_f1"}),
        ("qa", "QuestionAnswering", {"exact_match", "f1"}),
        ("clm", "CausalLM", {"accuracy", "perplexity", "tokens", "bits_per_byte"}),
    ],
)
def test_the_known_outputs_a_calm_log_and_no_token(flags, tmp_path, task, auto, keys):
    secrets = f"--token {SECRET} --hub_token {SECRET} --log_level debug" * (task == "glue")
    job = script(
        task, f"{flags(task)} --do_train --do_eval --max_steps 2 {secrets} --output_dir {tmp_path}", 2
    ).ok()
    assert results(tmp_path) == results(tmp_path, "train") | results(tmp_path, "eval")
    events = read_events(tmp_path)
    for key in keys | {"loss", "samples"}:
        assert events[f"eval/{key}"] == [(2, pytest.approx(results(tmp_path)[f"eval_{key}"]))]
    for kind in ("train", "eval"):
        assert events[f"system/{kind}_tokens_per_second"][0][1] > 0
        assert events[f"system/{kind}_peak_memory_mb"][0][1] > 0
    _, report = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert "model-index" in (tmp_path / "README.md").read_text()
    assert read(tmp_path / "run_record.json")["versions"]["transformers"] == transformers.__version__
    assert SECRET not in job.log
    assert not [name for name, data in contents(tmp_path).items() if SECRET.encode() in data]
    assert job.log.count("global batch") == job.log.count("all_results.json") == 1
    assert "\r" not in job.log and "it/s" not in job.log


@pytest.mark.cpu
def test_the_recorded_settings_repeat_the_run(train, tmp_path):
    train("--learning_rate 0.02 --lr_scheduler_type cosine --seed 5 --do_eval").ok()
    script("glue", f"{tmp_path}/out/run_settings.json --output_dir {tmp_path}/again").ok()
    assert weight_gap(tmp_path / "out", tmp_path / "again") == 0
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(read(tmp_path / "out/run_settings.json")))
    script("glue", f"{tmp_path}/run.yaml --output_dir {tmp_path}/yaml").ok()
    assert results(tmp_path / "yaml") == results(tmp_path / "out")


@pytest.mark.parametrize("task", ["glue", "qa", "clm"])
def test_a_dry_run_leaves_the_output_folder_alone(flags, tmp_path, task):
    best = "--eval_strategy steps --load_best_model_at_end"
    job = script(task, f"{flags(task)} --do_train {best} --dry_run --output_dir {tmp_path}/out", 2).ok()
    for words in (
        "Row 2 of the train data",
        "loss of one step",
        "loss of one validation batch",
        "peak memory",
    ):
        assert job.log.count(words) == 1
    assert not (tmp_path / "out").exists()


def test_a_users_text_stays_text_in_tensorboard(models, tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    text = "**bold** | <img src=x> [link](http://127.0.0.1/) `code` &amp; _it_"
    (tmp_path / "rows.tsv").write_text(f"text\tlabel\n{text}\tpositive\n{text}\tnegative\n")
    script(
        "glue",
        f"--model_name_or_path {models}/sentiment --validation_file {tmp_path}/rows.tsv "
        f"--do_eval --output_dir {tmp_path}/out",
    ).ok()
    events = read_events(tmp_path / "out")
    page = markdown_to_safe_html(events["eval/worst_mistakes/text_summary"][0][1])
    assert text in [
        html.unescape(cell) for cell in re.findall(r"<td>([^<]*)</td>", page.replace("<br>", " "))
    ]
    matrix = re.findall(
        r"<td>(\d+)</td>", markdown_to_safe_html(events["eval/confusion_matrix/text_summary"][0][1])
    )
    assert matrix in (["1", "0", "1", "0"], ["0", "1", "0", "1"])  # the same text gets the same prediction


def test_a_label_is_neither_a_formula_nor_a_command_to_the_terminal(models, tmp_path):
    names = ["=1+2", "\x1b[2Jred\nError: forged", "-1"]
    rows = [{"text": "soup", "label": name} for name in names]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    for winner, shown in enumerate(["'=1+2", None, "-1"]):
        model = tiny.bert(id2label=dict(enumerate(names)))
        model.classifier.bias.data[winner] += 99
        model.save_pretrained(tmp_path / "model")
        command = (
            f"--model_name_or_path {tmp_path}/model --tokenizer_name {models}/bert --do_eval --do_predict"
        )
        files = f"--validation_file {tmp_path}/rows.json --test_file {tmp_path}/rows.json"
        log = script("glue", f"{command} {files} --output_dir {tmp_path}/out").ok().log
        assert "\x1b" not in log and "\nError" not in log and "\\x1b[2Jred\\nError" in log
        assert shown is None or f"0\t{shown}\n" in (tmp_path / "out/predict_results.txt").read_text()
        first = json.loads((tmp_path / "out/eval_predictions.jsonl").read_text().splitlines()[0])
        assert first["prediction"] == names[winner]


def test_an_id_is_escaped_in_an_error(flags, tmp_path):
    row = {"id": "\x1b]0;x\x07\nforged", "question": "what", "context": "soup", "answer": "soup"}
    (tmp_path / "rows.json").write_text(json.dumps([row, row]))
    job = script("qa", f"{flags('qa')} --do_eval --validation_file {tmp_path}/rows.json").refused(
        "already taken"
    )
    assert "\x1b" not in job.log and "\nforged" not in job.log


def test_a_qa_dry_run_needs_no_evaluation(flags):
    assert "All went well" in script("qa", f"{flags('qa')} --do_train --dry_run").ok().log


def have_an_older_copy_too(folder):
    (folder / "transformers-1.0.dist-info").mkdir()
    (folder / "transformers-1.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 1.0\n")
    sys.path.append(str(folder))


def test_the_record_has_the_version_that_was_imported(flags, tmp_path):
    before = partial(have_an_older_copy_too, tmp_path)
    script("clm", f"{flags('clm')} --do_eval --output_dir {tmp_path}/out", before=before).ok()
    assert read(tmp_path / "out/eval_record.json")["versions"]["transformers"] == transformers.__version__
