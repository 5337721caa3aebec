"""Each column, key and mark is used or named, and predictions can be joined back to their rows."""

import json
import logging
import math
import random
from contextlib import contextmanager

import pytest

from tests.helpers import chats, tiny
from tests.helpers.launch import INPUTS, alone, lines, read, results, script
from utils_clm import ClmDataArguments, ClmModelArguments
from utils_clm.chat.rows import make_chat
from utils_clm.splits import find_corpora
from utils_common import Cache, TrainingArguments, UserError
from utils_common.data import marks
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_common.data.text_files import BadRows
from utils_common.storage.files import to_json
from utils_glue import GlueDataArguments, GlueModelArguments, read_examples
from utils_glue.tags import are_one_hot, is_list, read_tags
from utils_qa import QaDataArguments
from utils_qa.questions import read_questions, read_rows

CLEAN = {
    "glue": [{"text": word, "label": str(n % 2)} for n, word in enumerate(tiny.WORDS[:4])],
    "qa": [{"question": "What?", "context": f"It is {word}.", "answer": word} for word in tiny.WORDS[:4]],
    "text": [{"text": word} for word in tiny.WORDS[:4]],
    "chat": [{"messages": chats.talk("Say it.", word)} for word in tiny.WORDS[:4]],
}


@contextmanager
def logged():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("everyrank").addHandler(handler)
    yield said
    logging.getLogger("everyrank").removeHandler(handler)


def what_is_read(kind, folder, model, args):
    given = {"dataset_name": str(folder), "validation_split_percentage": 0}
    if kind in ("text", "chat"):
        flags = ClmDataArguments(**given), ClmModelArguments(model)
        corpora = find_corpora(*flags, args, Cache(*flags[::-1]))
        if kind == "text":
            return [piece.text for piece in corpora["train"].pieces()]
        chat = make_chat(corpora, chats.tokenizer(), flags[0], args)
        return [chat.encode(row.cells["messages"]) for row in corpora["train"].rows(BadRows())]
    flags = (GlueDataArguments if kind == "glue" else QaDataArguments)(**given), GlueModelArguments(model)
    found = (read_examples if kind == "glue" else read_questions)(*flags, args, Cache(*flags[::-1]))
    table = getattr(found, "tables", found)["train"]
    return [table[name][:] for name in (("text", "label") if kind == "glue" else ("context", "answers"))]


def add_unknown_things(home, model):
    generator, args, outcomes = random.Random(0), TrainingArguments(home / "out", do_train=True), []
    expected = {}  # each kind's first case is the clean one
    for kind, clean in CLEAN.items():
        for case in range(9):
            name = "".join(generator.choices("bcdfghjk", k=7))
            rows, folder = json.loads(json.dumps(clean)), home / f"{kind}{case}"
            folder.mkdir()
            if case % 3 == 2:
                suffix = generator.choice([".jsonl", ".csv", ".txt", ".bin"])
                (folder / f"{name}{suffix}").write_text(json.dumps(clean[0]))
            for row in generator.sample(rows, generator.randrange(1, 5)) if case and case % 3 < 2 else ():
                holder = generator.choice(row["messages"]) if kind == "chat" and case % 3 else row
                holder[name] = generator.choice([False, 0, 1.5, "reject", ["a"], {"b": None}])
            (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            with logged() as said:
                found = what_is_read(kind, folder, model, args)
            outcomes.append(
                (kind, case, found == expected.setdefault(kind, found), case == 0 or name in "".join(said))
            )
    return outcomes


def test_an_unknown_column_key_or_file_changes_nothing_and_is_named(models, tmp_path):
    outcomes = alone(add_unknown_things, tmp_path, str(models / "bert"))
    assert len(outcomes) == 36 and [one for one in outcomes if not all(one[2:])] == []


def test_the_docs_list_every_mark():
    page = (INPUTS.parents[1] / "docs/data.md").read_text()
    assert [name for mark in marks.MARKS for name in mark.names.split() if f"`{name}`" not in page] == []


# Labels


def classify(model, file, folder, extra="", phase="eval"):
    split = {"eval": "validation", "predict": "test", "train": "train"}[phase]
    command = f"--model_name_or_path {model} --do_{phase} --{split}_file {INPUTS / 'glue' / file} {extra}"
    return script("glue", f"{command} --max_steps 1 --output_dir {folder}")


def test_rejected_labels_stop_the_run_until_a_flag_settles_them(models, tmp_path):
    given = models / "unnamed", "accept_reject.jsonl", tmp_path
    classify(*given, "--labels food,travel").refused("line 2", "'answer'", "--drop_rejected_rows")
    assert "4 rows are left out" in classify(*given, "--labels food,travel --drop_rejected_rows").ok().log
    assert [one["line"] for one in lines(tmp_path / "eval_predictions.jsonl")] == [1, 4, 5, 8]
    classify(*given, "--labels food,travel --ignore_marks answer").ok()
    assert results(tmp_path)["eval_samples"] == 8


def test_one_hot_lists_are_not_two_tags_on_every_row(models, tmp_path):
    classify(models / "bert", "one_hot.jsonl", tmp_path, phase="train").refused("a 0 or 1 for each label")


def test_what_looks_one_hot():
    assert are_one_hot([["True", "False"], [], ["False", "True"]]) and not are_one_hot([["0", "1"], ["1"]])


def test_lists_in_brackets_hold_the_same_tags():
    def tags(name):
        rows = list(file_source(INPUTS / "glue" / name, Layout()).rows(["text", "labels"], BadRows()))
        assert all(is_list(row.cells["labels"]) for row in rows)
        return rows[0], [read_tags(row, "labels", None) for row in rows]

    row, found = tags("tags_brackets.csv")
    assert found == tags("tags.jsonl")[1]
    for row.cells["labels"] in ('{"a, b",c}', "{'a, b', 'c'}", "('a, b', 'c')", '["a, b", c]'):
        assert is_list(row.cells["labels"]) and read_tags(row, "labels", ";") == ["a, b", "c"]
    assert not is_list("[NEUTRAL]") and not is_list("(other)")


def test_two_numbers_for_three_classes_are_ambiguous(tmp_path):
    tiny.bert(id2label=dict(enumerate(["bad", "neutral", "good"]))).save_pretrained(tmp_path / "m")
    tiny.wordpiece().save_pretrained(tmp_path / "m")
    (tmp_path / "a.csv").write_text("text,label\nawful,0\nlovely,1\n")
    given = tmp_path / "m", tmp_path / "a.csv", tmp_path / "out"
    classify(*given).refused("--labels", "3 classes")
    classify(*given, "--labels 0,unused,1").ok()
    labels = [
        list(one["probabilities"]).index(one["label"]) for one in lines(given[2] / "eval_predictions.jsonl")
    ]
    assert labels == [0, 2]


def test_fasttext_lines(tmp_path):
    def cells(name, text):
        (tmp_path / name).write_text(text)
        return [
            tuple(row.cells.values()) for row in file_source(tmp_path / name, Layout()).rows((), BadRows())
        ]

    assert cells("a.txt", '__label__x "a, b\n\nc __label__y\n') == [('"a, b', "x"), ("c", "y")]
    assert cells("a.train", "__label__x a\n__label__x __label__y\tb\n") == [("a", ["x"]), ("b", ["x", "y"])]
    with pytest.raises(UserError, match="--column_names text"):
        cells("b.txt", "the first text\nthe second\n")


# Questions


def questions(path, split="train"):
    return list(read_rows([], file_source(path, Layout()), split, False, False))


def test_mrqa(tmp_path):
    (row,) = questions(INPUTS / "qa/detected_answers.jsonl")
    assert (row["id"], row["answers"], row["answer_starts"]) == ("m1", ["Hale"], [58])
    text = (INPUTS / "qa/detected_answers.jsonl").read_text().replace('["Hale"]', '["Mr Hale", "hale"]')
    (tmp_path / "a.jsonl").write_text(text.replace('"text": "Hale"', '"text": "hale"'))
    assert questions(tmp_path / "a.jsonl")[0]["answers"] == ["Hale"]
    detected = {"text": ["b"], "char_spans": [{"start": [2], "end": [2]}]}
    (tmp_path / "b.jsonl").write_text(
        json.dumps({"question": "?", "context": "b b", "detected_answers": detected})
    )
    assert questions(tmp_path / "b.jsonl")[0]["answer_starts"] == [2]
    assert questions(tmp_path / "a.jsonl", "validation")[0]["answers"] == ["Hale", "Mr Hale", "hale"]


@pytest.mark.parametrize(
    ("key", "shown"), [("qas", "context_text, query_text"), ("items", r"items \[query_text\]")]
)
def test_an_unknown_nested_layout_shows_the_keys_found_and_wanted(tmp_path, key, shown):
    (tmp_path / "a.json").write_text(json.dumps([{"context_text": "a", key: [{"query_text": "b"}]}]))
    with pytest.raises(UserError, match=f"needs a `question` and a `context`, and this has .*{shown}"):
        questions(tmp_path / "a.json")


# Predictions


def test_a_classifiers_predictions_carry_the_users_columns(models, tmp_path):
    given = models / "sentiment", "tickets.csv", tmp_path
    classify(*given, "--id_column_name ticket --keep_columns Text --top_probabilities 1", "predict").ok()
    records = lines(tmp_path / "predict_predictions.jsonl")
    assert [one["id"] for one in records] == ["T-101", "T-102", "T-103"]
    assert records[2]["Text"] == "A real joy to watch."
    assert all(list(one["probabilities"]) == [one["prediction"]] for one in records)
    header, *rows = (tmp_path / "predict_results.txt").read_text().splitlines()
    assert header == "index\tprediction\tid\tText" and rows[2].endswith("\tT-103\tA real joy to watch.")
    classify(*given, "--keep_columns tikcet", "predict").refused("no column tikcet")


@pytest.mark.parametrize("task", ["qa", "clm"])
def test_answers_carry_them_too(models, tmp_path, task):
    row = {"question": "What?", "context": "The sea."} if task == "qa" else {"prompt": "The sea"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"key": "k7", "id": [1], "score": math.nan}))
    model = f"{models}/reader" if task == "qa" else f"{models}/gpt2 --max_new_tokens 2"
    command = (
        f"--model_name_or_path {model} --do_predict --test_file {tmp_path}/a.jsonl --output_dir {tmp_path}/o"
    )
    script(task, f"{command} --id_column_name key --keep_columns id,score").ok()
    (record,) = lines(tmp_path / "o/predict_predictions.jsonl")
    assert (record["id"], record["file_id"], record["score"]) == ("k7", [1], None)


def test_every_json_file_is_valid(tmp_path):
    assert json.loads(to_json(['a \\" NaN', math.nan, -math.inf]), parse_constant=pytest.fail) == [
        'a \\" NaN',
        None,
        -math.inf,
    ]
    tiny.bert(num_labels=1).save_pretrained(tmp_path / "m")
    tiny.wordpiece().save_pretrained(tmp_path / "m")
    (tmp_path / "a.csv").write_text("text,label\nawful,1\nlovely,1\n")  # a constant has no correlation
    extra = f"--do_train --train_file {tmp_path}/a.csv --max_grad_norm inf --eval_strategy epoch"
    classify(tmp_path / "m", tmp_path / "a.csv", tmp_path / "out", extra).ok()
    assert read(tmp_path / "out/eval_results.json")["eval_pearson"] is None
    for path in (tmp_path / "out").rglob("*.json"):
        json.loads(path.read_text(), parse_constant=lambda word, path=path: pytest.fail(f"{path}: {word}"))
