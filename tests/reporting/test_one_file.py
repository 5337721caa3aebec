"""From one labelled file to held-out scores, predictions to join, a model to serve and two compared runs."""

import json
from collections import Counter

import huggingface_hub
import openpyxl
import pandas
import pytest
import transformers

from tests.helpers import plain, zoo
from tests.helpers.launch import INPUTS, ROOT, SAMPLES, lines, read, results, script, slow
from utils_common.task.splits import hold_out

pytestmark = pytest.mark.cpu
COMPARE = ROOT / "examples/compare_runs.py"
REVIEWS = pandas.read_csv(SAMPLES / "reviews_train.csv")


@pytest.fixture
def run(models, tmp_path):
    def launch(task, extra, ranks=1, out="out", model=None):
        model = model or models / {"glue": "sentiment", "qa": "reader", "clm": "gpt2"}[task]
        return script(task, f"--model_name_or_path {model} --output_dir {out} {extra}", ranks, cwd=tmp_path)

    return launch


def test_the_split_is_seeded_and_stratified_and_keeps_groups_whole():
    strata = [0] * 800 + [1] * 160 + [2] * 39 + [3]
    groups = [number // 2 if number < 400 else number for number in range(1000)]
    kept, held = hold_out(groups, strata, 10, seed=1)
    assert sorted(kept + held) == list(range(1000)) and not {groups[n] for n in kept} & {
        groups[n] for n in held
    }
    assert Counter(strata[number] for number in held) == {0: 80, 1: 16, 2: 4}
    assert held == hold_out(groups, strata, 10, seed=1)[1] != hold_out(groups, strata, 10, seed=2)[1]


def test_one_file_is_enough_and_shared_rows_are_counted(run, tmp_path):
    frame = pandas.concat([REVIEWS, REVIEWS.assign(text=REVIEWS.text.str.upper())], ignore_index=True)
    frame.assign(id=frame.index + 500).to_csv(tmp_path / "a.csv", index=False)
    command = "--train_file a.csv --do_train --do_eval --max_steps 1"
    run("glue", command, 2).ok()
    held, rows = (
        read(tmp_path / "out/train_held_out_ids.json"),
        lines(tmp_path / "out/eval_predictions.jsonl"),
    )
    assert [(row["id"], row["line"]) for row in rows] == [(name, int(name) - 498) for name in held]
    assert (len(held), results(tmp_path / "out")["train_samples"]) == (26, 230)
    assert {(int(name) - 500) % 128 for name in held} == {int(name) - 500 for name in held[:13]}
    assert read(tmp_path / "out/run_record.json")["validation_rows_in_training_data"] == {"validation": 0}
    log = run("glue", f"{command} --validation_file a.csv --max_train_samples 100", out="shared").ok().log
    assert "200 of the 256 validation rows are also training rows" in log


def test_a_contexts_questions_stay_together(run, tmp_path):
    run("qa", f"--train_file {SAMPLES}/questions_train.json --do_train --do_eval --max_steps 1").ok()
    held = set(read(tmp_path / "out/train_held_out_ids.json"))
    paragraphs = [
        one for article in read(SAMPLES / "questions_train.json")["data"] for one in article["paragraphs"]
    ]
    assert len(held) == results(tmp_path / "out")["eval_samples"] == 12
    assert all(len({question["id"] in held for question in one["qas"]}) == 1 for one in paragraphs)


@pytest.mark.parametrize("task", ["glue", slow("qa"), "clm"])
def test_several_validation_files_are_each_scored_under_their_name(run, tmp_path, task):
    plain.write_data(tmp_path / "news.jsonl", task)
    plain.write_data(tmp_path / "mail.jsonl", task, plain.TEXTS[:3])
    best = "--eval_strategy steps --eval_steps 1 --metric_for_best_model mail_loss --load_best_model_at_end"
    command = f"--train_file mail.jsonl --do_train --max_steps 1 {best} --validation_split_percentage 0"
    assert "3 of the 7" in run(task, f"{command} --validation_file news.jsonl mail.jsonl", 2).ok().log
    for name in ("news", "mail"):
        run(task, f"--do_eval --validation_file {name}.jsonl", out=name, model="out").ok()
        assert results(tmp_path / "out")[f"eval_{name}_loss"] == results(tmp_path / name)["eval_loss"]
        assert any(key.startswith(f"eval_{name}_") for key in read(tmp_path / "out/eval_intervals.json"))


def test_a_sheet_with_three_text_columns_scores_as_the_joined_text(run, tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Survey"],
        [],
        ["A", "B", "C", "Label"],
        ["a real", "joy", 5, 1],
        [],
        ["dull", None, "x\ty", 0.0],
    ):
        book.active.append(row)
    book.create_sheet("notes")["A1"] = "a note"
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text("text,label\na real / joy / 5,1\ndull / x\ty,0\n")
    command = "--do_eval --validation_file a.xlsx --text_column_names a,b,c --text_column_delimiter ' / '"
    run("glue", command).refused("Sheet, notes", "--sheet_name")
    run("glue", f"{command} --sheet_name Sheet").ok()
    run("glue", "--do_eval --validation_file a.csv", out="csv").ok()
    assert results(tmp_path / "out") == results(tmp_path / "csv")
    assert [row["line"] for row in lines(tmp_path / "out/eval_predictions.jsonl")] == [4, 6]


def test_each_class_is_scored_and_many_classes_keep_the_files_small(run, tmp_path):
    from sklearn.metrics import classification_report

    names = [f"c{number}" for number in range(30)]
    base = zoo.save(tmp_path / "base", "bert", "glue", id2label=dict(enumerate(names)))
    REVIEWS.assign(label=(names * 5)[:128]).to_csv(tmp_path / "a.csv", index=False)
    log = run("glue", "--do_eval --validation_file a.csv --do_predict --test_file a.csv", model=base).ok().log
    rows = lines(tmp_path / "out/predict_predictions.jsonl")
    said = [row["prediction"] for row in rows]
    expected = classification_report([row["label"] for row in rows], said, output_dict=True, zero_division=0)
    for name, scores in read(tmp_path / "out/eval_classes.json").items():
        assert list(scores.values()) == list(expected[name].values())
    assert f"never predicted {30 - len(set(said))}: " in " ".join(log.split()) and "weakest" in log
    assert all(
        len(row["probabilities"]) == 20 and next(iter(row["probabilities"])) == row["prediction"]
        for row in rows
    )


def test_answers_come_with_their_offsets(run, tmp_path):
    run("qa", f"--do_predict --test_file {INPUTS}/qa/unlabelled.jsonl").ok()
    best = read(tmp_path / "out/predict_nbest_predictions.json")
    given, rows = lines(INPUTS / "qa/unlabelled.jsonl"), lines(tmp_path / "out/predict_predictions.jsonl")
    for line, (question, row) in enumerate(zip(given, rows, strict=True), start=1):
        assert (row["line"], row["prediction"]) == (line, question["context"][row["start"] : row["end"]])
        assert row["probability"] == best[row["id"]][0]["probability"]
        assert all(question["context"][one["start"] : one["end"]] == one["text"] for one in best[row["id"]])


def test_the_saved_model_serves_as_it_was_scored(run, tmp_path):
    data = f"--train_file {SAMPLES}/reviews_train.csv --validation_file {SAMPLES}/reviews_train.csv --do_eval"
    run("glue", f"{data} --do_train --max_steps 1 --max_seq_length 7").ok()
    served = transformers.pipeline("text-classification", tmp_path / "out")(
        list(REVIEWS.text), truncation=True
    )
    ours = [max(row["probabilities"].values()) for row in lines(tmp_path / "out/eval_predictions.jsonl")]
    assert [row["score"] for row in served] == pytest.approx(ours, abs=1e-5)
    run("glue", data, model="out", out="again").ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "out")["eval_loss"]
    assert (
        "0 truncated to 200" in run("glue", f"{data} --max_seq_length 200", model="out", out="long").ok().log
    )


@pytest.mark.parametrize(
    ("task", "data", "metric", "units"),
    [
        ("glue", f"{SAMPLES}/reviews_train.csv", "accuracy", 128),
        ("qa", f"{SAMPLES}/questions_train.json", "f1", 30),
        ("clm", "documents.jsonl --block_size 48", "perplexity", 60),
        slow("clm", "long.txt --block_size 48 --eval_stride 40", "perplexity", 8),
    ],
)
def test_intervals_on_any_ranks_and_a_comparison(run, tmp_path, task, data, metric, units):
    text = (SAMPLES / "logbook_train.txt").read_text()
    (tmp_path / "documents.jsonl").write_text(
        "\n".join(json.dumps({"text": line}) for line in text.splitlines())
    )
    (tmp_path / "long.txt").write_text(text * 2)
    command, key = f"--do_eval --validation_file {data}", f"eval_{metric}"
    assert "(95%: " in run(task, command, out="a").ok().log
    run(task, command, 3, out="again").ok()
    found = read(tmp_path / "a/eval_intervals.json")
    assert found == read(tmp_path / "again/eval_intervals.json") and found[key]["units"] == units
    assert found[key]["low"] < results(tmp_path / "a")[key] < found[key]["high"]

    training = f"--do_train --train_file {data.split()[0]} --max_steps 60 --learning_rate 0.01"
    run(task, f"{command} {training}", out="b").ok()
    assert "95%" in huggingface_hub.ModelCard.load(tmp_path / "b/README.md").text
    gain = json.loads(script(COMPARE, "a b --json", cwd=tmp_path).ok().log)[key]
    assert gain["low"] < gain["difference"] < gain["high"]
    assert gain["difference"] == pytest.approx(
        results(tmp_path / "b")[key] - results(tmp_path / "a")[key], rel=1e-5
    )
    log = script(COMPARE, "a b", cwd=tmp_path).ok().log
    assert "B is better" in log and "A is better" not in log and "rows that changed most\n" in log
    assert "better" not in script(COMPARE, "a again", cwd=tmp_path).ok().log
    run(task, f"{command} --max_eval_samples 20", out="fewer").ok()
    script(COMPARE, "a fewer", cwd=tmp_path).refused("different rows")


def test_rows_in_another_order_are_paired_by_their_content(run, tmp_path):
    for name, frame in (("a", REVIEWS), ("b", REVIEWS[::-1])):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        run("glue", f"--do_eval --validation_file {name}.csv", out=name).ok()
    gain = json.loads(script(COMPARE, "a b --json", cwd=tmp_path).ok().log)["eval_macro_f1"]
    assert gain == {"difference": 0, "low": 0, "high": 0}
