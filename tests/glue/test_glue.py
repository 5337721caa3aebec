"""Columns, labels and scores of classification and regression."""

import json

import datasets
import numpy as np
import pytest
import torch
import transformers

from tests.helpers import tiny
from tests.helpers.launch import INPUTS, read, results, script
from tests.helpers.tables import TEXTS, table
from utils_glue.tasks import TASKS


@pytest.fixture
def run(models, tmp_path):
    def launch(extra, model="sentiment", **files):
        for split, content in files.items():
            (tmp_path / f"{split}.csv").write_text(content)
            extra += f" --{split}_file {tmp_path}/{split}.csv"
        common = (
            f"--model_name_or_path {models / model} --max_steps 2 --overwrite_output_dir "
            f"--output_dir {tmp_path}/out"
        )
        return script("glue", f"{common} {extra}")

    return launch


def predictions(folder, name="eval_predictions.jsonl"):
    return [json.loads(line) for line in (folder / "out" / name).read_text().splitlines()]


def plain_logits(folder, *texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat(
        [model(**tokenizer(*row, return_tensors="pt")).logits for row in zip(*texts, strict=True)]
    ).detach()


@pytest.mark.cpu
def test_the_sample_files_agree_and_predictions_are_in_input_order(run, models, tmp_path):
    scores = []
    for name in ("clean", "semicolons", "extra_columns"):
        job = run(f"--do_eval --validation_file {INPUTS}/glue/{name}.csv").ok()
        scores.append(results(tmp_path / "out"))
    assert scores[0] == scores[1] == scores[2] and scores[0]["eval_samples"] == 6
    assert "text: sentence; label: label" in job.log
    texts = [line.partition(";")[0] for line in (INPUTS / "glue/semicolons.csv").read_text().splitlines()[1:]]
    plain, rows = plain_logits(models / "sentiment", texts).softmax(-1), predictions(tmp_path)
    assert [(row["id"], row["label"]) for row in rows] == [
        (str(101 + n), ["POSITIVE", "NEGATIVE"][n % 2]) for n in range(6)
    ]
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], plain, atol=1e-6)

    run(f"--do_predict --test_file {INPUTS}/glue/unlabelled.csv").ok()
    lines = (tmp_path / "out/predict_results.txt").read_text().splitlines()
    assert lines == [
        "index\tprediction",
        *(f"{n}\t{['NEGATIVE', 'POSITIVE'][i]}" for n, i in enumerate(plain.argmax(-1))),
    ]


def refuse_to_load_a_model():
    transformers.PreTrainedModel.from_pretrained = None


@pytest.mark.parametrize(
    ("name", "words"), [("blank_label", "line 5"), ("unseen_label", "'neutral'"), ("extra_comma", "line 2")]
)
def test_a_bad_file_is_named_before_the_model_loads(run, models, tmp_path, name, words):
    command = (
        f"--model_name_or_path {models}/sentiment --do_eval "
        f"--validation_file {INPUTS}/glue/{name}.csv --output_dir {tmp_path}"
    )
    script("glue", command, 2, before=refuse_to_load_a_model).refused(f"{name}.csv", words)
    assert "Skipped 1 bad rows" in script("glue", f"{command} --skip_bad_rows").ok().log


@pytest.mark.parametrize(
    ("model", "labels", "extra"),
    [
        ("sentiment", [" Positive ", "negative"], ""),
        ("sentiment", ["1.0", "0"], ""),
        ("sentiment", ["re\u0301ussi", "raté"], "--labels raté,réussi"),
        ("sentiment", ["good", "bad"], "--labels bad,good"),
        ("unnamed", ["1", "0"], ""),
        ("unnamed", ["good", "bad"], "--labels bad good"),
    ],
)
def test_labels_match_by_name_by_id_or_by_flag(run, models, tmp_path, model, labels, extra):
    run(f"--do_eval {extra}", model, validation=table(labels)).ok()
    loss = torch.nn.functional.cross_entropy(plain_logits(models / model, TEXTS), torch.tensor([1, 0] * 3))
    assert results(tmp_path / "out")["eval_loss"] == pytest.approx(loss.item(), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "labels", "extra", "names"),
    [
        ("bert", ["spam", "Ham", "ham"], "", ["Ham", "spam"]),
        ("bert", ["10", "2", "1"], "", ["1", "2", "10"]),
        ("gpt2", ["b", "a"], "", ["a", "b"]),
        ("sentiment", ["c", "b", "a"], "--ignore_mismatched_sizes", ["a", "b", "c"]),
    ],
)
def test_the_saved_model_carries_the_names(run, tmp_path, model, labels, extra, names):
    content = table(labels, "text,topic")
    run(f"--do_train --do_eval {extra}", model, train=content, validation=content).ok()
    assert list(read(tmp_path / "out/config.json")["id2label"].values()) == names
    trained = predictions(tmp_path)
    plain = plain_logits(tmp_path / "out", TEXTS).softmax(-1)  # unpadded, which matters for a decoder
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in trained], plain, atol=1e-5)
    run("--do_eval", tmp_path / "out", validation=content).ok()
    assert predictions(tmp_path) == trained


def test_regression_on_pairs_with_decimal_commas(run, tmp_path):
    scores = [0.5, 4.25, 1.0, 3.5, 2.0, 5.0]
    lines = [
        f"{a};{b};{str(value).replace('.', ',')}\n"
        for a, b, value in zip(TEXTS, TEXTS[::-1], scores, strict=True)
    ]
    content = "Left;Right;Score\n" + "".join(lines)
    job = run(
        "--do_train --do_eval --do_regression --text_column_names left,right --max_seq_length 8",
        "bert",
        train=content,
        validation=content,
    ).ok()
    too_long = sum(len(ids) > 8 for ids in tiny.wordpiece()(TEXTS, TEXTS[::-1])["input_ids"])
    assert too_long and f"{too_long} truncated to 8 tokens" in job.log
    guesses, metrics = (
        np.array([row["prediction"] for row in predictions(tmp_path)]),
        results(tmp_path / "out"),
    )
    assert metrics["eval_mse"] == pytest.approx(np.mean((guesses - scores) ** 2))
    assert metrics["eval_loss"] == pytest.approx(metrics["eval_mse"])
    assert metrics["eval_pearson"] == pytest.approx(np.corrcoef(guesses, scores)[0, 1])
    assert metrics["eval_spearmanr"] == pytest.approx(
        np.corrcoef(guesses.argsort().argsort(), np.argsort(np.argsort(scores)))[0, 1]
    )


# For each task: the header of its original files, and its texts on the hub.
LAYOUTS = {
    "cola": ("source label mark A", "sentence"),
    "sst2": ("A=sentence label", "sentence"),
    "mrpc": ("label=Quality #1_ID #2_ID A=#1_String B=#2_String", "sentence1 sentence2"),
    "stsb": ("index genre A=sentence1 B=sentence2 label=score", "sentence1 sentence2"),
    "qqp": ("id qid1 qid2 A=question1 B=question2 label=is_duplicate", "question1 question2"),
    "mnli": ("index genre A=sentence1 B=sentence2 label1 label=gold_label", "premise hypothesis"),
    "qnli": ("index A=question B=sentence label", "question sentence"),
    "rte": ("index A=sentence1 B=sentence2 label", "sentence1 sentence2"),
    "wnli": ("index A=sentence1 B=sentence2 label", "sentence1 sentence2"),
}


def write_task(name, folder):
    """The same rows as an original TSV folder and as the hub's Parquet files."""
    task, (header, hub_texts) = TASKS[name], LAYOUTS[name]
    ids = [n % len(task.labels) for n in range(6)] if task.labels else [n * 0.75 for n in range(6)]
    values = {
        "A": [f'"{text}' for text in TEXTS],
        "B": TEXTS[::-1],
        "label": [task.labels[n] for n in ids] if task.submits_names else ids,
    }
    (folder / "tsv").mkdir()
    for split in ("dev", "test"):
        columns = [(word.partition("=")[0], word.rpartition("=")[2]) for word in header.split()]
        columns = [("index", "index"), ("A", "sentence")] if (name, split) == ("cola", "test") else columns
        columns = [column for column in columns if split == "dev" or column[0] != "label"]
        lines = [[title.replace("_", " ") if "#" in title else title for _, title in columns]] * (
            (name, split) != ("cola", "dev")
        )
        lines += [[str(values.get(role, range(6))[n]) for role, _ in columns] for n in range(6)]
        hub = dict(zip(hub_texts.split(), (values["A"], values["B"]), strict=False))
        rows = datasets.Dataset.from_dict(
            hub | {"label": ids if split == "dev" else [-1] * 6, "idx": range(6)}
        )
        rows = (
            rows.cast_column("label", datasets.ClassLabel(names=list(task.labels))) if task.labels else rows
        )
        for kind in ("_matched", "_mismatched") if name == "mnli" else ("",):
            (folder / "tsv" / f"{split}{kind}.tsv").write_text(
                "".join("\t".join(line) + "\n" for line in lines)
            )
            rows.to_parquet(
                folder / "hub" / "data" / f"{split.replace('dev', 'validation')}{kind}-00000-of-00001.parquet"
            )


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.cpu
def test_each_task_from_tsv_and_from_the_hubs_columns(run, tmp_path, name):
    task = TASKS[name]
    # The model has the labels in the reverse order or, for STS-B, scores above 5.
    model = tiny.bert(
        id2label=dict(enumerate(label.upper() for label in reversed(task.labels or ("score",))))
    )
    model.classifier.bias.data += 9
    model.save_pretrained(tmp_path / "model")
    tiny.wordpiece().save_pretrained(tmp_path / "model")
    write_task(name, tmp_path)
    outputs = []
    for data in (f"--data_dir {tmp_path}/tsv", f"--dataset_name {tmp_path}/hub"):
        run(f"--task_name {name.upper()} {data} --do_eval --do_predict", tmp_path / "model").ok()
        outputs.append(
            (
                results(tmp_path / "out"),
                {p.name: p.read_text() for p in (tmp_path / "out/submission").iterdir()},
            )
        )
    assert outputs[0] == outputs[1]

    metrics, submission = outputs[0]
    texts = [[f'"{text}' for text in TEXTS], TEXTS[::-1]][: len(task.texts)]
    logits = plain_logits(tmp_path / "model", *texts).flip(-1)
    if task.labels:
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(6) % len(task.labels))
        assert metrics["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = [
        (task.labels[n] if task.submits_names else n) if task.labels else "5.000"
        for n in logits.argmax(-1).tolist()
    ]
    files = ["MNLI-m.tsv", "MNLI-mm.tsv"] if name == "mnli" else [f"{task.folder}.tsv"]
    assert submission == dict.fromkeys(
        files, "index\tprediction\n" + "".join(f"{n}\t{value}\n" for n, value in enumerate(expected))
    )
    assert {f"eval_{metric}" for metric in task.metrics} <= metrics.keys()
    assert ("eval_accuracy_mm" in metrics) == (name == "mnli")
    assert (tmp_path / f"out/predict_results_{name}.txt").exists()
