"""A saved folder reads rows as its run did, in a script and through `load_predictor`."""

import json
import runpy
from functools import partial

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.launch import (
    INPUTS,
    SAMPLES,
    alone,
    contents,
    edited,
    lines,
    read,
    results,
    script,
    script_path,
)
from tests.released.test_released import flattened

pytestmark = pytest.mark.cpu
TRAIN = "--do_train --do_eval --do_predict --max_steps 4 --learning_rate 0.02"
WORDS = tiny.WORDS[::7]


def serve(program, folder, rows):
    """The records of all rows together, and of each alone."""
    predict = runpy.run_path(str(script_path(program)))["load_predictor"](folder)
    found = predict(rows), [predict([row])[0]["prediction"] for row in rows], predict([])
    assert not torch.distributed.is_initialized()
    return found


def check(models, folder, task, rows, extra, program=None):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = " ".join(f"--{split}_file {folder}/rows.jsonl" for split in ("train", "validation", "test"))
    command = f"--model_name_or_path {models}/bert {files} {TRAIN} {extra} --output_dir {folder}/out"
    script(program or task, command).ok()
    expected, before = lines(folder / "out/predict_predictions.jsonl"), contents(folder)
    together, each, none = alone(serve, program or task, folder / "out", rows)
    assert flattened(together) == pytest.approx(flattened(expected), abs=1e-5)
    assert flattened(each) == pytest.approx(flattened([row["prediction"] for row in expected]), abs=1e-5)
    assert none == [] and contents(folder) == before

    scoring = f"--model_name_or_path {folder}/out --validation_file {folder}/rows.jsonl --do_eval"
    log = script(program or task, f"{scoring} --output_dir {folder}/again").ok().log
    assert results(folder / "again", "eval") == pytest.approx(results(folder / "out", "eval"))
    assert "From the model's folder" in log
    return scoring


@pytest.mark.parametrize(
    "extra", ["", "--use_peft --version_2_with_negative --null_score_diff_threshold -0.3"]
)
def test_answers_from_contexts_of_ten_windows(models, tmp_path, extra):
    texts = [" ".join((WORDS * 9)[n : n + 10 + 40 * n]) for n in range(6)]
    rows = [
        {"question": f"what is {text[:9]}", "context": text, "answer": text.split()[-3]} for text in texts
    ]
    check(
        models,
        tmp_path,
        "qa",
        rows,
        f"--max_seq_length 40 --doc_stride 8 --max_answer_length 2 --n_best_size 3 {extra}",
    )
    assert len(tiny.wordpiece().encode(texts[-1])) > 10 * 20


def test_tags_with_thresholds(models, tmp_path):
    rows = [
        {"text": row["text"], "kinds": ";".join(row["labels"])} for row in lines(INPUTS / "glue/tags.jsonl")
    ]
    check(models, tmp_path, "glue", rows, "--label_column_name kinds --label_separator ; --tune_thresholds")
    assert set(read(tmp_path / "out/config.json")["label_thresholds"].values()) != {0.5}


def test_scores_from_columns_in_their_order_and_a_flag_that_is_given_wins(models, tmp_path):
    rows = [
        {"id": f"r{n}", "a": word, "b": " ".join(WORDS[:n]), "c": "soup", "label": n / 4}
        for n, word in enumerate(WORDS[:9])
    ]
    extra = "--do_regression --text_column_names c,b,a --text_column_delimiter , --max_seq_length 9"
    scoring = check(models, tmp_path, "glue", rows, extra)
    assert "[{'c': '...', 'b': '...', 'a': '...'}]" in (tmp_path / "out/README.md").read_text()
    log = script("glue", f"{scoring} --text_column_names a,b --output_dir {tmp_path}/other").ok().log
    assert "--text_column_names ['c', 'b', 'a']. This run has ['a,b']" in log
    assert results(tmp_path / "other")["eval_loss"] != results(tmp_path / "out")["eval_loss"]


def test_an_edited_copy_serves_as_it_trained(models, tmp_path):
    join = "    batch['text'] = [f'{a} {b}' for a, b in zip(batch['title'], batch['text'])]\n    texts = ["
    mine = edited("glue", tmp_path / "my_model.py", "    texts = [", join)
    rows = [{"sentence": word, "title": WORDS[-n], "label": "ab"[n % 2]} for n, word in enumerate(WORDS[:9])]
    check(models, tmp_path, "glue", rows, "--use_peft", mine)
    assert "from my_model import load_predictor" in (tmp_path / "out/README.md").read_text()


def test_a_language_model_is_scored_as_it_was(flags, tmp_path):
    reading = "--keep_linebreaks false --eval_stride 20"
    script(
        "clm", f"{flags('clm')} {reading} --do_train --max_steps 1 --do_eval --output_dir {tmp_path}/out"
    ).ok()
    scoring = f"--model_name_or_path {tmp_path}/out --validation_file {SAMPLES}/logbook_dev.txt --do_eval"
    script("clm", f"{scoring} --output_dir {tmp_path}/again").ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "out")["eval_loss"]
    (tmp_path / "other.jsonl").write_text(json.dumps({"prompt": "who", "completion": "soup"}))
    script("clm", f"{scoring} --validation_file {tmp_path}/other.jsonl --output_dir {tmp_path}/chat").ok()


def test_tags_from_a_column_each(models, tmp_path):
    rows = [{"text": word, "x": n % 2, "y": n // 3 % 2} for n, word in enumerate(WORDS[:9])]
    check(models, tmp_path, "glue", rows, "--label_column_name y,x")


def refusal(folder, rows, **flags):
    with pytest.raises(ValueError) as raised:
        runpy.run_path(str(script_path("glue")))["load_predictor"](folder, **flags)(rows)
    return str(raised.value)


def test_other_columns_are_read_only_where_their_order_is_plain(models, tmp_path):
    def score(model, header, extra=""):
        (tmp_path / "a.csv").write_text(f"{header}\nsoup,it was cold,a\njoy,five stars,b\n")
        files = f"--train_file {tmp_path}/a.csv --validation_file {tmp_path}/a.csv --do_eval"
        return script("glue", f"--model_name_or_path {model} {files} --output_dir {tmp_path}/again {extra}")

    for name, order in ("plain", "sentence1,sentence2"), ("turned", "sentence2,sentence1"):
        own = (
            f"--do_train --text_column_names {order} --label_column_name stars --output_dir {tmp_path}/{name}"
        )
        score(models / "bert", "sentence1,sentence2,stars", own).ok()
    score(tmp_path / "plain", "premise,hypothesis,label").ok()
    assert results(tmp_path / "again")["eval_loss"] == results(tmp_path / "plain")["eval_loss"]
    score(tmp_path / "turned", "premise,hypothesis,label").refused("['sentence2', 'sentence1']", "not there")
    assert "not there" in alone(refusal, tmp_path / "turned", [{"premise": "a", "hypothesis": "b"}])
    assert "not there" in alone(
        partial(refusal, text_column_names="titel"), tmp_path / "plain", [{"text": "a"}]
    )
