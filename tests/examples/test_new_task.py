"""run_ner.py gets from the task layer all that the three scripts have."""

import json
import random
from functools import partial

import datasets
import pytest
import torch
import transformers
from seqeval import metrics

from examples.new_task.run_ner import EntityRecognition, tokenize
from tests.helpers import faults, tiny
from tests.helpers.launch import ROOT, SAMPLES, commands, lines, read, results, script, torchrun, weight_gap
from utils_common.task import ROW

pytestmark = pytest.mark.cpu
NER, DATA = ROOT / "examples/new_task/run_ner.py", SAMPLES / "entities.jsonl"
TRAIN = (
    f"--train_file {DATA} --do_train --do_eval --validation_split_percentage 20 --max_seq_length 20 "
    "--max_steps 30 --save_steps 10 --learning_rate 0.02 --adam_epsilon 1e-3"
)


def using(model, folder):
    return f"--model_name_or_path {model} --output_dir {folder}/out"


def on_two_ranks(models, folder):
    return f"--model_name_or_path {models}/bert {TRAIN} --per_device_train_batch_size 6 --output_dir {folder}"


def seqeval_scores(true, said):
    scores = {
        name: getattr(metrics, f"{name}_score")(true, said, zero_division=0)
        for name in ("f1", "precision", "recall")
    }
    return scores | {"accuracy": metrics.accuracy_score(true, said)}


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ner")
    script(NER, on_two_ranks(models, folder), 2).ok()
    return folder


def test_it_runs_under_torchrun(models, trained, tmp_path):
    commands(f"{torchrun()} {NER} {on_two_ranks(models, tmp_path)}").ok()
    assert weight_gap(trained, tmp_path) == 0 and results(tmp_path) == results(trained)


def test_the_scores_are_seqevals_on_any_tags():
    chance, tags = random.Random(0), ["O", "O", "B-a", "I-a", "B-b-c", "I-b-c"]
    for _ in range(200):
        sizes = [chance.randrange(1, 9) for _ in range(chance.randrange(1, 6))]
        true, said = ([chance.choices(tags, k=size) for size in sizes] for _ in range(2))
        ours = {name: one.value for name, one in EntityRecognition.measures(None, said, true).items()}
        assert ours == pytest.approx(seqeval_scores(true, said))


def test_the_held_out_rows_are_scored_as_a_plain_loop_scores_them(trained):
    model = transformers.AutoModelForTokenClassification.from_pretrained(trained)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(trained), lines(DATA)
    written, said, cut = lines(trained / "eval_predictions.jsonl"), [], 0
    assert [line["id"] for line in written] == read(trained / "train_held_out_ids.json")
    for row in (rows[line["line"] - 1] for line in written):
        inputs = tokenizer(row["tokens"], is_split_into_words=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**inputs).logits[0].argmax(dim=-1).tolist()
        spans = [inputs.word_to_tokens(word) for word in range(len(row["tokens"]))]
        said.append([model.config.id2label[best[span.start]] if span else "O" for span in spans])
        cut += None in spans
    true = [rows[line["line"] - 1]["ner_tags"] for line in written]
    assert [(line["label"], line["prediction"]) for line in written] == list(zip(true, said, strict=True))
    expected, scores = seqeval_scores(true, said), results(trained)
    assert {name: scores[f"eval_{name}"] for name in expected} == pytest.approx(expected)
    interval = read(trained / "eval_intervals.json")["eval_f1"]
    assert cut and 0 < interval["low"] < scores["eval_f1"] < interval["high"]


def test_a_killed_run_resumes_on_other_ranks_and_is_compared(models, trained, tmp_path):
    command = (
        f"--model_name_or_path {models}/bert {TRAIN} --output_dir {tmp_path} --per_device_train_batch_size"
    )
    script(NER, f"{command} 12", before=partial(faults.at_step, 25, faults.kill))
    assert "checkpoint-20" in script(NER, f"{command} 4", 3).ok().log
    assert weight_gap(trained, tmp_path) < 1e-4
    log = script(ROOT / "examples/compare_runs.py", f"{trained} {tmp_path} --json").ok().log
    assert json.loads(log)["eval_f1"]["difference"] == 0


def test_a_saved_tagger_predicts_rows_with_no_tags(trained, tmp_path):
    expected, rows = lines(trained / "eval_predictions.jsonl"), lines(DATA)
    datasets.Dataset.from_list([{"tokens": rows[one["line"] - 1]["tokens"]} for one in expected]).to_json(
        tmp_path / "a.jsonl"
    )
    command = f"{using(trained, tmp_path)} --test_file {tmp_path}/a.jsonl --do_predict"
    assert "All went well" in script(NER, f"{command} --dry_run").ok().log
    script(NER, f"{command} --pad_to_max_length", 2).ok()
    written = lines(tmp_path / "out/predict_predictions.jsonl")
    assert [line["prediction"] for line in written] == [line["prediction"] for line in expected]


def test_a_data_sets_class_ids_are_read_as_their_names(trained, tmp_path):
    names = ["I-person", "B-person", "I-location", "B-location", "O"]
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        ner_tags=datasets.List(datasets.ClassLabel(names=names)),
    )
    rows = [lines(DATA)[int(number)] for number in read(trained / "train_held_out_ids.json")]
    datasets.Dataset.from_list([features.encode_example(row) for row in rows], features).to_parquet(
        tmp_path / "a.parquet"
    )
    script(NER, f"{using(trained, tmp_path)} --validation_file {tmp_path}/a.parquet --do_eval").ok()
    assert results(tmp_path / "out")["eval_f1"] == results(trained)["eval_f1"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"tokens": ["a", "b"], "ner_tags": ["O"]}, "line 2: it has 2 tokens and 1 ner_tags"),
        ({"tokens": ["a"], "ner_tags": [3]}, "line 2: the tag '3' is not O"),
        ({"tokens": "a b", "ner_tags": ["O"]}, "line 2: 'tokens' should be a list"),
        ({"tokens": ["a"]}, "line 2: it has no 'ner_tags'"),
        ({"tokens": ["a"], "ner_tags": ["B-ship"]}, "no tag 'B-ship'"),
    ],
)
def test_a_bad_row_is_named(trained, tmp_path, row, words):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(lines(DATA)[0])}\n{json.dumps(row)}\n")
    script(
        NER,
        f"{using(trained, tmp_path)} --train_file {tmp_path}/a.jsonl --do_train",
    ).refused(words)


@pytest.mark.parametrize("make", [tiny.byte_level, tiny.sentencepiece, tiny.wordpiece])
def test_words_get_the_tokens_that_they_are_served_with(make):
    tokenizer, batch = make(), {"tokens": [["we", "", "met", "the", "keeper"]], ROW: [0]}
    features = tokenize(batch, tokenizer, 99, [])
    ids, (first, empty, *starts) = features.input_ids[0], features.starts[0]
    assert ids == tokenizer.encode("we  met the keeper") and empty == -1
    for start, word in zip([first, *starts], ["we", "met", "the", "keeper"], strict=True):
        assert word.startswith(tokenizer.decode(ids[start]).strip().removeprefix("▁"))


MULTIPLE_CHOICE = """
import numpy as np
from datasets import List, Value
from transformers import AutoModelForMultipleChoice
from utils_common import Trainer, cli
from utils_common.task import RowTask, Share

class Choice(RowTask):
    name, label_column = "multiple-choice", "answer"
    columns = {"question": Value("string"), "choices": List(Value("string")), "answer": Value("int64")}

    @staticmethod
    def read_row(row):
        cells = {"question": row.text("question"), "choices": row.texts("choices")}
        return cells | {"answer": row.cells.get("answer")}

    def decode(self, output, feature, row):
        return output.argmax()

    def measures(self, predictions, labels):
        return {"accuracy": Share(np.equal(predictions, labels))}

def tokenize(batch, tokenizer, max_length, labels):
    rows = [tokenizer([one] * len(many), many) for one, many in zip(batch["question"], batch["choices"])]
    features = {name: [row[name] for row in rows] for name in rows[0]}
    return features | ({"labels": batch["answer"]} if "answer" in batch else {})

def main():
    task = Choice(flags := Choice.parse_flags(None))
    features, model = task.make_features(tokenize, task.tables), task.load_model(AutoModelForMultipleChoice)
    task.run(Trainer(model, flags.training, task.collator, **task.trainer_options(features)), features)

cli.run(main)
"""


@pytest.mark.parametrize("extra", ["", "--pad_to_max_length"])
def test_multiple_choice_equals_a_plain_loop(models, tmp_path, extra):
    chance = random.Random(0)
    texts = [
        [" ".join(chance.choices(tiny.WORDS, k=chance.randrange(1, 6))) for _ in range(4)] for _ in range(20)
    ]
    rows = datasets.Dataset.from_list(
        [{"question": one, "choices": many, "answer": len(one) % 3} for one, *many in texts]
    )
    rows.to_json(tmp_path / "a.jsonl")
    rows.remove_columns("answer").to_json(tmp_path / "b.jsonl")
    (tmp_path / "mine.py").write_text(MULTIPLE_CHOICE)
    command = (
        f"{using(models / 'bert', tmp_path)} --train_file {tmp_path}/a.jsonl --test_file {tmp_path}/b.jsonl"
    )
    command += f" --do_train --do_eval --do_predict --max_steps 2 {extra}"
    assert "loss of one validation batch" in script(tmp_path / "mine.py", f"{command} --dry_run").ok().log
    script(tmp_path / "mine.py", command, 2).ok()

    model, tokenizer = (
        transformers.AutoModelForMultipleChoice.from_pretrained(tmp_path / "out"),
        tiny.wordpiece(),
    )
    for (one, *many), line in zip(texts, lines(tmp_path / "out/predict_predictions.jsonl"), strict=True):
        scores = [model(torch.tensor([[tokenizer.encode(one, choice)]])).logits.item() for choice in many]
        assert line["prediction"] == scores.index(max(scores))
