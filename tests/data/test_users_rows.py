"""Rows reach the model as the user meant them, and predictions find their way back."""

import json

import pytest

from examples import run_clm
from tests.helpers import tiny
from tests.helpers.launch import INPUTS, SAMPLES, results, script
from utils_common import UserError
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.data.text_files import BadRows


@pytest.fixture
def run(models, tmp_path):
    def launch(task, extra, rows=None):
        if rows is not None:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        model = {"glue": "sentiment", "qa": "reader", "clm": "gpt2"}[task]
        common = f"--model_name_or_path {models / model} --overwrite_output_dir --output_dir {tmp_path}/out"
        return script(task, f"{common} {extra}", cwd=tmp_path)

    return launch


def cells(path, **layout):
    rows = file_source(path, Layout(**layout)).rows({"text", "label", "review", "quality"}, BadRows())
    return [list(row.cells.values()) for row in rows]


@pytest.mark.parametrize("extra", ["", "--streaming"])
@pytest.mark.cpu
def test_rows_that_are_lines_score_as_their_text_does(run, tmp_path, extra):
    lines = (SAMPLES / "logbook_dev.txt").read_text().splitlines(keepends=True)
    run("clm", f"--do_eval --validation_file {SAMPLES}/logbook_dev.txt").ok()
    whole, command = results(tmp_path / "out"), f"--do_eval --validation_file rows.jsonl {extra}"
    assert "lines of one text" in run("clm", command, [{"text": text} for text in ["", *lines]]).ok().log
    assert results(tmp_path / "out") == whole | {"eval_samples": len(lines) + 1}
    assert "separate documents" in run("clm", f"{command} --rows_are documents").ok().log
    assert results(tmp_path / "out")["eval_tokens"] > whole["eval_tokens"]
    run("clm", f"{command} --rows_are lines", [{"text": line.strip()} for line in lines]).ok()
    assert results(tmp_path / "out") == whole


def test_a_document_gets_no_second_special_token():
    batch = {"text": ["calm", "<s>calm<end>"], "rows": [1, 1], "first": [True] * 2, "last": [True] * 2}
    bare, marked = run_clm.tokenize(batch, tiny.byte_level(with_bos=True), rows_are_documents=True)["ids"]
    assert bare.tolist() == marked.tolist() and (bare[0], bare[-1]) == (1, 0)


def test_a_line_as_wide_as_the_table_is_its_header(run):
    assert cells(INPUTS / "glue/own_header.csv")[:2] == [["where is my card", "cards"], ["review", "quality"]]
    job = run("glue", f"--do_eval --validation_file {INPUTS}/glue/own_header.csv")
    job.refused("customer_message, department", "--text_column_names")


def test_stray_quotes_that_fit_one_reading_stay_text():
    assert len(cells(INPUTS / "glue/stray_quotes.tsv")) == 3


def test_quotes_that_may_or_may_not_join_lines_are_asked_about():
    path = INPUTS / "glue/tab_and_break.tsv"
    with pytest.raises(UserError, match="line 2.*--quotechar"):
        cells(path)
    assert cells(path, quotechar='"')[0] == ["fine\tgood\nacting", "positive"]
    assert cells(path, quotechar="")[:2] == [['"fine', "good"], ['acting"', "positive"]]


@pytest.mark.parametrize(
    ("flag", "cell", "text"),
    [('"\'"', "'gut; ''sehr'' \"gut\"'", "gut; 'sehr' \"gut\""), ("none", '"gut', '"gut')],
)
def test_quotechar(run, tmp_path, flag, cell, text):
    (tmp_path / "news.csv").write_text(f"label;text\npositive;{cell}\n")
    command = "--do_eval --validation_file news.csv --dry_run"
    run("glue", command).refused("--quotechar")
    run("glue", f"{command} --quotechar {flag}").ok()
    assert cells(tmp_path / "news.csv", quotechar="" if flag == "none" else "'") == [["positive", text]]


@pytest.mark.parametrize(
    ("name", "content", "indices"),
    [
        ("empty_text.csv", None, "0 1 2"),
        ("skipped_row.csv", None, "0 2"),
        ("gaps.csv", "id,text\n1,good\n,\n\n4,bad\n\n", "0 3"),
        ("broken.jsonl", '{"text": "good"}\n{"text": \n{"text": "bad"}\n', "0 2"),
    ],
)
def test_a_predictions_index_is_its_rows_place_in_the_file(run, tmp_path, name, content, indices):
    (tmp_path / name).write_text(content or (INPUTS / "glue" / name).read_text())
    log = run("glue", f"--do_predict --test_file {name} --skip_bad_rows").ok().log
    lines = (tmp_path / "out/predict_results.txt").read_text().splitlines()[1:]
    assert [line.split("\t")[0] for line in lines] == indices.split()
    assert ("2 empty rows" in log) == (name == "gaps.csv")


def answer_starts(path):
    from utils_qa.questions import read_rows

    return [
        row["answer_starts"][0] for row in read_rows([], file_source(path, Layout()), "train", False, False)
    ]


def test_offsets_may_count_utf16_units(tmp_path):
    clear = (INPUTS / "qa/emoji_offsets.jsonl").read_text().strip()
    either = json.dumps({"question": "?", "context": "🙂🙂🙂🙂 tea tea", "answer": "tea", "answer_start": 9})
    for lines, starts in ([clear], [13]), ([either], [9]), ([either, clear], [5, 13]):
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        assert answer_starts(tmp_path / "rows.jsonl") == starts


LONG = [
    {"id": name, "question": "what", "context": "the " * 5 + "a " * count + "end", "answer": "a " * count}
    for name, count in (("short", 2), ("long", 40))
]


def test_answers_that_no_prediction_can_match_are_counted(run):
    command = "--do_eval --validation_file rows.jsonl"
    log = run("qa", command, LONG).ok().log
    assert "1 of 2 validation answers have more than 30 tokens" in log and "--max_answer_length 40" in log
    assert "answers have more" not in run("qa", f"{command} --max_answer_length 40").ok().log


def test_a_training_answer_that_fits_no_window_is_a_bad_row(run):
    command = "--do_train --train_file rows.jsonl --max_seq_length 32 --doc_stride 8 --max_steps 1"
    run("qa", command, LONG).refused("rows.jsonl (id long)", "--doc_stride")
    assert "Skipped 1 bad rows" in run("qa", f"{command} --skip_bad_rows").ok().log


def test_a_sample_of_a_sorted_file_says_how_many_classes_are_left(run):
    rows = [{"text": "a", "label": label} for label in ["negative"] * 3 + ["positive"]]
    command = "--do_train --train_file rows.jsonl --max_steps 1 --max_train_samples 3"
    assert "only 1 of the 2 classes" in run("glue", command, rows).ok().log


def test_a_file_flag_is_not_cut_to_its_last_value(run, tmp_path):
    run("glue", "--do_train --train_file a.csv --train-file=b.csv").refused("--train_file is given 2 times")
    for name, text in (
        ("a.yaml", "train_file: a\ntrain_file: b"),
        ("a.json", '{"train_file": 1, "train_file": 2}'),
    ):
        (tmp_path / name).write_text(text)
        script("glue", f"{tmp_path / name}").refused("train_file 2 times")


@pytest.mark.parametrize(
    "texts", [["Good, fun film", "Dull", "Slow"], ["Dull", "Nice", "A film; text", "Fine", "Good"]]
)
def test_one_line_does_not_choose_the_delimiter(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("\n".join(["phrase", *texts]))
    assert cells(tmp_path / "a.tsv") == [[text] for text in texts]


def test_a_bad_row_does_not_settle_what_quotes_mean(tmp_path):
    (tmp_path / "a.tsv").write_text('label\ttext\ngood\t"one\nbad\ttwo"\ngood\n')
    with pytest.raises(UserError, match="may join these lines"):
        cells(tmp_path / "a.tsv")
