"""Published and plain-loop figures, with real models. Some need the data folder in EVERYRANK_DATA.

Language models' losses are a plain loop's with its softmax in float64. In float32 they are up to 2e-5 lower.
"""

import json
import os
import re
from pathlib import Path

import pytest
import transformers

from tests.helpers import plain
from tests.helpers.launch import INPUTS, read, results, script
from utils_common.data.csv_files import Layout
from utils_common.data.sources import file_source
from utils_qa import questions, score
from utils_qa.spans import Prediction

pytestmark = pytest.mark.pretrained
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
GPT2 = "distilbert/distilgpt2 --block_size 512"
ANSWERS = {"q1": "1874", "q2": "41 metres", "q3": "wild yeast", "q4": "twelve hours"}


@pytest.fixture
def data():
    if not os.getenv("EVERYRANK_DATA"):
        pytest.skip("EVERYRANK_DATA is not set")
    return Path(os.environ["EVERYRANK_DATA"])


@pytest.fixture
def evaluate(tmp_path):
    def run(task, model, extra, ranks=2):
        script(
            task,
            f"--model_name_or_path {model} --do_eval {extra} --output_dir {tmp_path}",
            ranks,
            timeout=1800,
        ).ok()
        return results(tmp_path)

    return run


def test_sst2(evaluate, data):
    scores = evaluate("glue", SST2, f"--task_name sst2 --data_dir {data}/glue")
    assert scores["eval_accuracy"] == 794 / 872
    assert scores["eval_loss"] == pytest.approx(0.390203, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "extra", "figures"),
    [
        (SQUAD, "dev-v1.1.json --max_eval_samples 300", (83.3333, 86.8720)),
        (
            "deepset/roberta-base-squad2",
            "dev-v2.0.rebuilt.json --max_eval_samples 400 --version_2_with_negative",
            (79.25, 81.5647),
        ),
    ],
    ids=["1.1", "2.0"],
)
def test_squad(evaluate, data, model, extra, figures):
    scores = evaluate("qa", model, f"--validation_file {data}/squad/{extra}")
    assert (scores["eval_exact_match"], scores["eval_f1"]) == pytest.approx(figures, abs=1e-4)


@pytest.mark.parametrize(
    ("extra", "figures"), [("", (7077, 4.068906)), ("--eval_stride 256", (7090, 3.874167))]
)
def test_wikitext(evaluate, data, extra, figures):
    scores = evaluate("clm", GPT2, f"--validation_file {data}/wikitext2/test.head120.txt {extra}")
    assert (scores["eval_tokens"], scores["eval_loss"]) == pytest.approx(figures, abs=1e-6)


def read_questions(path, split="validation"):
    return list(questions.read_rows([], file_source(path, Layout()), split, negatives=True, skip=False))


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("v1.1", {"exact_match": 86.2062, "f1": 92.1956}),
        (
            "v2.0.rebuilt",
            {
                "exact": 78.7417,
                "f1": 81.7753,
                "HasAns_exact": 74.1059,
                "HasAns_f1": 80.1818,
                "NoAns_f1": 83.3642,
            },
        ),
    ],
)
def test_the_scorer_agrees_with_the_official_one(data, name, figures):
    rows, texts = (
        read_questions(data / f"squad/dev-{name}.json"),
        read(data / f"squad/predictions-bert-{name[:4]}.json"),
    )
    predictions = [Prediction(row["id"], texts[row["id"]], texts[row["id"]], 0, []) for row in rows]
    scores = score(
        predictions, [{"answers": {"text": row["answers"]}} for row in rows], negatives=name != "v1.1"
    )
    assert {key: scores[key] for key in figures} == pytest.approx(figures, abs=1e-4)


def test_every_qa_file_loads_whole(data):
    counts = {
        "squad/dev-v1.1": 10570,
        "squad/train-v1.1.slice": 11877,
        "squad/dev-v2.0.rebuilt": 11873,
        "xquad/xquad.zh": 1190,
    }
    assert {name: len(read_questions(data / f"{name}.json", "train")) for name in counts} == counts


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("sst2", {"train": 67349, "validation": 872, "test": 1821}),
        ("mrpc", {"train": 3668, "validation": 408, "test": 1725}),
        ("cola", {"train": 8551, "validation": 1043, "test": 1063}),
        ("stsb", {"train": 5749, "validation": 1500, "test": 1379}),
        ("wnli", {"train": 635, "validation": 71, "test": 146}),
        ("qnli", {"validation": 5463}),
        ("mnli", {"train": 1, "validation": 1, "validation_mm": 1, "test": 1, "test_mm": 1}),
        ("banking77", {"train": 10003, "test": 3080}),
    ],
)
def test_every_classification_folder_loads_whole(data, models, source, counts):
    where = (
        f"--dataset_name {data}/banking77"
        if source == "banking77"
        else f"--task_name {source} --data_dir {data}/glue"
    )
    phases = {"train": "--do_train", "validation": "--do_eval", "test": "--do_predict"}
    log = (
        script(
            "glue",
            f"--model_name_or_path {models}/bert --allow_random_head {where} "
            f"{' '.join(phases.get(s, '') for s in counts)} --dry_run",
        )
        .ok()
        .log
    )
    for split, count in counts.items():
        assert f"{split}: using {count:,} rows" in log


def test_the_small_qa_files(evaluate, tmp_path):
    losses = set()
    for name in ("nested.json", "flat.json", "rows.jsonl", "rows.csv", "offsets_off.jsonl"):
        scores = evaluate("qa", SQUAD, f"--validation_file {INPUTS}/qa/{name}", 1)
        assert scores["eval_f1"] == 100 and read(tmp_path / "eval_predictions.json") == ANSWERS
        losses.add(scores["eval_loss"])
    assert len(losses) == 1


def test_the_small_classification_files(evaluate, tmp_path):
    counts = {
        "clean.csv": 6,
        "semicolons.csv": 6,
        "extra_columns.csv": 6,
        "na_texts.csv": 10,
        "stray_quotes.tsv": 3,
    }
    predict = f"--do_predict --test_file {INPUTS}/glue/unlabelled.csv"
    scores = [
        evaluate("glue", SST2, f"--validation_file {INPUTS}/glue/{name} {predict}", 1) for name in counts
    ]
    assert [(one["eval_samples"], one["eval_accuracy"]) for one in scores] == [
        (count, 1.0) for count in counts.values()
    ]
    assert scores[0] == scores[1] == scores[2]
    assert (tmp_path / "predict_results.txt").read_text().split()[3::2] == ["POSITIVE", "NEGATIVE"] * 3


def test_the_small_text_files(evaluate):
    short = evaluate("clm", GPT2, f"--validation_file {INPUTS}/clm/short.txt", 1)
    assert (short["eval_tokens"], short["eval_loss"]) == pytest.approx((15, 4.505014), abs=2e-6)
    assert evaluate("clm", GPT2, f"--validation_file {INPUTS}/clm/documents.jsonl", 1)["eval_tokens"] == 58


def test_wikitext_as_the_hub_has_it(evaluate, data):
    scores = evaluate("clm", GPT2, f"--validation_file {data}/wikitext2/test.head120.rows.jsonl")
    assert (scores["eval_tokens"], scores["eval_loss"]) == (6985, pytest.approx(4.086253, abs=1e-5))


def test_documents_that_already_end(evaluate):
    assert evaluate("clm", GPT2, f"--validation_file {INPUTS}/clm/already_ended.jsonl")["eval_tokens"] == 58


def test_qa_fine_tunes_a_language_model_from_its_real_weights(evaluate, tmp_path):
    base, rows = "HuggingFaceTB/SmolLM2-135M", INPUTS / "qa/rows.jsonl"
    training = f"--do_train --train_file {rows} --max_steps 6 --learning_rate 1e-4 --save_strategy no"
    trained = evaluate("qa", base, f"--validation_file {rows} {training}", ranks=1)
    assert trained["eval_f1"] == 100
    ours = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path).base_model
    assert 0 < plain.gap(ours, transformers.AutoModel.from_pretrained(base, dtype="float32")) < 1e-3
    assert evaluate("qa", tmp_path, f"--validation_file {rows}")["eval_loss"] == trained["eval_loss"]


INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "tokens", "loss"),
    [
        *((name, 55, 2.006108) for name in ("messages.jsonl", "sharegpt.json", "parts.jsonl")),
        *((name, 13, 1.697205) for name in ("pairs.csv", "alpaca.json")),
        *((name, 3, 2.148163) for name in ("untyped_parts.jsonl", "system_prompt.csv")),
    ],
)
def test_the_chat_files(evaluate, name, tokens, loss, ranks):
    scores = evaluate("clm", INSTRUCT, f"--validation_file {INPUTS}/chat/{name}", ranks)
    assert (scores["eval_tokens"], scores["eval_loss"]) == (tokens, pytest.approx(loss, abs=1e-5))


def test_marked_turns_template_options_and_tickets(evaluate, data, tmp_path):
    assert (
        evaluate("clm", INSTRUCT, f"--validation_file {INPUTS}/chat/marked_turns.jsonl")["eval_tokens"] == 21
    )
    rated = evaluate("clm", INSTRUCT, f"--validation_file {INPUTS}/chat/rated.jsonl")
    assert (rated["eval_tokens"], rated["eval_loss"]) == (3, pytest.approx(2.757413, abs=5e-5))  # by the CPU
    options = f"{INPUTS}/chat/template_options.jsonl --chat_template {data}/templates/qwen3.jinja"
    assert evaluate("clm", INSTRUCT, f"--validation_file {options}")["eval_tokens"] == 3
    files = f"--validation_file {INPUTS}/glue/clean.csv --test_file {INPUTS}/glue/tickets.csv"
    evaluate("glue", SST2, f"{files} --do_predict --id_column_name ticket")
    said = map(json.loads, (tmp_path / "predict_predictions.jsonl").open())
    assert {one["id"]: one["prediction"][:3] for one in said} == {
        "T-101": "POS",
        "T-102": "NEG",
        "T-103": "POS",
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forged_turn_and_three_generations(evaluate, tmp_path, ranks):
    files = f"--validation_file {INPUTS}/chat/forged_turn.jsonl --test_file {INPUTS}/chat/pairs.csv"
    assert evaluate("clm", INSTRUCT, f"{files} --do_predict --max_new_tokens 12", ranks)["eval_tokens"] == 5
    assert [json.loads(line)["generation"] for line in (tmp_path / "predict_predictions.jsonl").open()] == [
        "The capital of Italy is Rome.",
        "The smallest number is 7, and the largest number is",
        "The opposite word for cold is cold.",
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_chat_files_that_need_a_word(data, tmp_path, ranks):
    command = f"--model_name_or_path {INSTRUCT} --do_eval --dry_run --validation_file {INPUTS}/chat"
    script("clm", f"{command}/no_answer.jsonl", ranks).refused("no_answer.jsonl, line 2")
    script("clm", f"{command}/tools.jsonl", ranks).refused("a tool call")
    log = (
        script("clm", f"{command}/tools.jsonl --chat_template {data}/templates/qwen2_5.jinja", ranks).ok().log
    )
    call, answer = re.findall("⟦(.*?)⟧", log)
    assert '"arguments": {"port": "Leith"}' in call and answer == "At five past two.<|im_end|>"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "tokens", "loss"),
    [
        ("gsm8k/test.jsonl --prompt_column_name question --completion_column_name answer", 2945, 1.291781),
        ("chat/fastchat.json", 722, 3.433895),
    ],
)
def test_public_conversations(evaluate, data, name, tokens, loss, ranks):
    scores = evaluate("clm", INSTRUCT, f"--validation_file {data}/{name} --max_eval_samples 20", ranks)
    assert (scores["eval_tokens"], scores["eval_loss"]) == (tokens, pytest.approx(loss, abs=1e-5))
