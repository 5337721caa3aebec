"""SQuAD's layouts, windows, span decoding and scores."""

import collections
import itertools
import json
import random

import pytest
import torch
import transformers

from examples import run_qa
from tests.helpers import tiny
from tests.helpers.launch import INPUTS, read, results, script
from utils_common.collate import PadCollator
from utils_qa import Windowing, score
from utils_qa.answers import Answer, locate
from utils_qa.scores import match
from utils_qa.spans import Prediction, best_spans, choose_answer


@pytest.fixture
def run(models, tmp_path):
    return lambda extra: script(
        "qa", f"--model_name_or_path {models}/reader --output_dir {tmp_path}/out {extra}"
    )


def write_rows(path, change):
    rows = [json.loads(line) for line in (INPUTS / "qa/rows.jsonl").read_text().splitlines()]
    path.write_text("".join(json.dumps(change(number, row)) + "\n" for number, row in enumerate(rows)))
    return path


@pytest.mark.cpu
def test_every_layout_gives_the_same_result(run, tmp_path):
    outputs = []
    for name in ("nested.json", "flat.json", "rows.jsonl", "rows.csv", "offsets_off.jsonl"):
        log = run(f"--do_eval --validation_file {INPUTS}/qa/{name}").ok().log
        assert ("3 answer offsets were wrong" in log) == (name == "offsets_off.jsonl")
        outputs.append((results(tmp_path / "out"), read(tmp_path / "out/eval_predictions.json")))
    assert outputs[1:] == outputs[:1] * 4
    assert list(outputs[0][1]) == ["q1", "q2", "q3", "q4"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "--do_train --train_file {}/answer_missing.jsonl",
            ["answer_missing.jsonl", "q3", "not in the context"],
        ),
        ("--do_eval --validation_file {}/duplicate_id.jsonl", ["duplicate_id.jsonl", "q1", "line 1"]),
        ("--do_eval --validation_file {}/unlabelled.jsonl", ["unlabelled.jsonl", "--test_file"]),
        ("--do_eval --validation_file {}/../glue/clean.csv", ["clean.csv", "`question`"]),
        ("--do_eval --validation_file {}/rows.csv --max_seq_length 128", ["--doc_stride"]),
    ],
)
def test_a_bad_file_is_named(run, flags, words):
    run(flags.format(INPUTS / "qa")).refused(*words)


def test_a_long_question_is_cut_and_an_unlabelled_file_gets_no_scores(run, tmp_path):
    job = run(
        f"--do_eval --validation_file {INPUTS}/qa/long_question.jsonl --do_predict "
        f"--test_file {INPUTS}/qa/unlabelled.jsonl"
    )
    assert "1 long questions were cut" in job.ok().log
    assert (
        len(read(tmp_path / "out/eval_predictions.json"))
        == len(read(tmp_path / "out/predict_predictions.json"))
        == 4
    )
    assert results(tmp_path / "out", "predict") == {"predict_samples": 4}


def test_ids_may_be_numbers_or_absent(run, tmp_path):
    for change, ids in (
        (lambda n, row: row | {"id": 7 + n}, "7 8 9 10"),
        (lambda n, row: row | {"id": None}, "0 1 2 3"),
    ):
        run(f"--do_eval --validation_file {write_rows(tmp_path / 'rows.jsonl', change)}").ok()
        assert list(read(tmp_path / "out/eval_predictions.json")) == ids.split()


def test_unanswerable_questions(run, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", lambda n, row: row | {"answers": []} if n == 1 else row)
    run(f"--do_eval --validation_file {path}").refused("q2", "--version_2_with_negative")
    command = f"--do_eval --validation_file {path} --version_2_with_negative --null_score_diff_threshold"
    run(f"{command} -99").ok()
    silent = results(tmp_path / "out")
    assert (silent["eval_exact"], silent["eval_HasAns_f1"], silent["eval_NoAns_f1"]) == (25, 0, 100)
    assert list(read(tmp_path / "out/eval_null_odds.json")) == ["q1", "q2", "q3", "q4"]
    run(f"{command}={silent['eval_best_f1_thresh']}").ok()
    assert results(tmp_path / "out")["eval_f1"] == pytest.approx(silent["eval_best_f1"])


def test_the_loss_is_the_models_own_on_unpadded_rows(run, models, tmp_path):
    run(
        f"--do_train --max_steps 1 --train_file {INPUTS}/qa/rows.csv --do_eval "
        f"--validation_file {INPUTS}/qa/rows.csv"
    ).ok()
    model, tokenizer = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out"),
        tiny.wordpiece(),
    )
    losses = []
    for row in map(json.loads, (INPUTS / "qa/rows.jsonl").read_text().splitlines()):
        encoded = tokenizer(row["question"], row["context"], return_tensors="pt")
        start, text = row["answers"]["answer_start"][0], row["answers"]["text"][0]
        first, last = (
            torch.tensor([encoded.char_to_token(0, place, 1)]) for place in (start, start + len(text) - 1)
        )
        losses.append(model(**encoded, start_positions=first, end_positions=last).loss.item())
    assert results(tmp_path / "out")["eval_loss"] == pytest.approx(sum(losses) / 4, abs=1e-5)


def test_an_offset_moves_to_the_nearest_match():
    context = "a cat, a bobcat and a cat"
    assert [locate(Answer("cat", start), context) for start in (2, 0, 10, 20, 999, -5)] == [
        2,
        2,
        12,
        22,
        22,
        2,
    ]
    assert locate(Answer("cat", None), "bobcat and cat") == 11
    assert locate(Answer("dog", 3), context) is None


@pytest.mark.parametrize("make_tokenizer", [tiny.wordpiece, tiny.byte_level, tiny.sentencepiece])
def test_gold_spans_come_back_through_windows_and_decoding(make_tokenizer):
    tokenizer, chance = make_tokenizer(), random.Random(0)
    windowing = Windowing.fit(tokenizer, length=96, stride=40)
    for _ in range(60):
        chinese = chance.random() < 0.3
        words = chance.choices(tiny.CHINESE if chinese else tiny.WORDS, k=chance.randrange(3, 150))
        parts = [word + ("" if chinese else chance.choice([" ", " ", "  ", "\n"])) for word in words]
        first, opening = chance.randrange(len(words)), chance.choice(["", " ", "\ufeff "])
        context, answer = (
            opening + "".join(parts),
            "".join(parts[first : first + chance.randrange(1, 4)]).strip(),
        )
        question = " ".join(chance.choices(tiny.WORDS, k=chance.choice([3, 200])))
        row = {"id": "q", "question": question, "context": context, "answers": [answer]}
        row["answer_starts"] = [len(opening + "".join(parts[:first]))]
        table = run_qa.tokenize(
            {name: [value] for name, value in row.items()}, tokenizer, windowing, for_training=False
        )
        columns = [
            "input_ids",
            "char_starts",
            "char_ends",
            "null_position",
            "start_positions",
            "end_positions",
        ]
        windows = table.select(columns).to_pylist()
        assert max(len(window["input_ids"]) for window in windows) <= 96
        covered = {
            n
            for w in windows
            for span in zip(w["char_starts"], w["char_ends"], strict=True)
            for n in range(*span)
        }
        assert covered >= {n for n, character in enumerate(context) if character not in " \n\ufeff"}

        # A model that puts all its weight on the training targets must give the gold answer.
        batch = PadCollator(0)(windows)
        logits = [
            torch.nn.functional.one_hot(batch[name], batch["input_ids"].shape[1]).float()
            for name in columns[-2:]
        ]
        spans = {name: value.numpy() for name, value in best_spans(*logits, batch, 5, 40).items()}
        assert choose_answer("q", context, spans, None).text == answer


def test_the_best_span_is_the_best_of_all_pairs():
    torch.manual_seed(0)
    starts, ends = torch.randn(2, 50, 20)
    offsets = torch.arange(20).repeat(50, 1).masked_fill(torch.arange(20) < 4, -1)  # four tokens of question
    inputs = {
        "char_starts": offsets,
        "char_ends": offsets + (offsets >= 0),
        "attention_mask": torch.ones(50, 20),
    }
    found = best_spans(starts, ends, inputs | {"null_position": torch.zeros(50, dtype=int)}, 3, max_length=5)
    for row in range(50):
        pairs = [(first, last) for first in range(4, 20) for last in range(first, min(first + 5, 20))]
        best = sorted(pairs, key=lambda pair: -(starts[row, pair[0]] + ends[row, pair[1]]))[:3]
        assert (
            list(zip(found["start"][row].tolist(), (found["end"][row] - 1).tolist(), strict=True))[:3] == best
        )


def test_scores_by_hand():
    assert match("The  Eiffel Tower!", ["eiffel tower", "Paris"], False) == (1, 1)
    assert match("tall iron tower", ["Paris", "the iron tower of Paris"], False) == (0, pytest.approx(4 / 7))
    assert match("", [], True) == (1, 1)
    assert match("Paris", [], True) == match("", ["Paris"], True) == (0, 0)


def test_the_best_threshold_is_the_best_of_all_and_gives_its_score():
    chance = random.Random(0)
    for _ in range(30):
        golds = [{"answers": {"text": chance.choice([[], ["red brick"]])}} for _ in range(12)]
        guesses = [
            (chance.choice(["red brick", "brick", "oak"]), chance.randrange(-3, 4)) for _ in golds
        ]  # with ties

        def scores_at(threshold, guesses=guesses, golds=golds):
            return score(
                [Prediction("", "" if odds > threshold else span, span, odds, []) for span, odds in guesses],
                golds,
                True,
            )

        for name in ("exact", "f1"):
            best = max(scores_at(threshold)[name] for threshold in range(-4, 4))
            assert scores_at(0)[f"best_{name}"] == pytest.approx(best)
            assert scores_at(scores_at(0)[f"best_{name}_thresh"])[name] == pytest.approx(best)


def test_an_answers_probability_is_among_all_spans_whatever_the_n_best_size():
    start, end = torch.randn(2, 2, 12, generator=torch.Generator().manual_seed(0)) * 3
    places = torch.stack([torch.arange(12), torch.arange(6, 18)])  # two windows that share six characters
    inputs = {"char_starts": places, "char_ends": places + 1, "attention_mask": torch.ones(2, 12)}
    inputs["null_position"], shares = torch.zeros(2, dtype=int), collections.Counter()
    for window, first, more in itertools.product(range(2), range(12), range(3)):
        if first + more < 12:
            span = int(places[window, first]), int(places[window, first + more]) + 1
            shares[span] += (start[window, first] + end[window, first + more]).exp().item()
    found = set()
    for count in (1, 5, 50):
        windows = {name: part.numpy() for name, part in best_spans(start, end, inputs, count, 3).items()}
        answer = choose_answer("q", "abcdefghijklmnopqr", windows, None, count)
        assert len(answer.n_best()) == count
        found.add(answer.probability)
    assert list(found) == [pytest.approx(shares[answer.span] / shares.total(), rel=1e-3)]
