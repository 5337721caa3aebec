"""Several labels a row, weights, and thresholds."""

import json

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from tests.helpers import plain, zoo
from tests.helpers.launch import INPUTS, lines, read, results, script
from utils_common import Cache
from utils_common.flags import DataArguments, ModelArguments
from utils_glue import make_features

pytestmark = pytest.mark.cpu
NAMES = ["billing", "login", "shipping"]
ROWS = [json.loads(line) for line in (INPUTS / "glue/tags.jsonl").read_text().splitlines()]
TRUE = torch.tensor([[float(name in row["labels"]) for name in NAMES] for row in ROWS])
TAGS = INPUTS / "glue/tags.jsonl"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    settings = {"id2label": dict(enumerate(NAMES)), "problem_type": "multi_label_classification"}
    return zoo.save(tmp_path_factory.mktemp("tags"), "bert", "glue", initializer_range=0.3, **settings)


@pytest.fixture
def run(base, tmp_path):
    def launch(extra, ranks=1, model=base, out="out"):
        return script("glue", f"--model_name_or_path {model} --output_dir {out} {extra}", ranks, cwd=tmp_path)

    return launch


def logits_of(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in ROWS])


def test_each_way_to_write_tags_gives_the_plain_scores(run, base, tmp_path):
    pandas.DataFrame(ROWS).to_csv(tmp_path / "lists.csv")
    logits = logits_of(plain.load(base, "glue"), base).detach()
    expected = {
        "eval_loss": binary_cross_entropy_with_logits(logits, TRUE).item(),
        "eval_micro_f1": f1_score(TRUE, logits > 0, average="micro"),
        "eval_macro_f1": f1_score(TRUE, logits > 0, average="macro"),
        "eval_accuracy": (TRUE.bool() == (logits > 0)).all(dim=1).float().mean().item(),
        "eval_samples": 6,
        "eval_roc_auc": roc_auc_score(TRUE, logits),
        "eval_average_precision": average_precision_score(TRUE, logits),
    }
    joined, columns = (INPUTS / f"glue/tags_{name}.csv" for name in ("joined", "columns"))
    for data in (
        TAGS,
        "lists.csv",
        f"{joined} --label_separator ,",
        f"{columns} --label_column_name shipping,login,billing",
    ):
        run(f"--do_eval --validation_file {data}").ok()
        assert results(tmp_path / "out") == pytest.approx(expected, abs=1e-6)
    rows = lines(tmp_path / "out/eval_predictions.jsonl")
    assert [row["label"] for row in rows] == [row["labels"] for row in ROWS]
    np.testing.assert_allclose(
        [list(row["probabilities"].values()) for row in rows], logits.sigmoid(), atol=1e-6
    )


def test_a_multi_label_model_gets_no_softmax_on_unlabelled_rows(run, base, tmp_path):
    pandas.DataFrame(ROWS)[["text"]].to_csv(tmp_path / "a.csv")
    run("--do_predict --test_file a.csv").ok()
    said = logits_of(plain.load(base, "glue"), base) > 0
    expected = [[name for name, is_on in zip(NAMES, row, strict=True) if is_on] for row in said]
    assert [row["prediction"] for row in lines(tmp_path / "out/predict_predictions.jsonl")] == expected


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (None, "--label_separator"),
        (["a", "b", "a|b"], "--label_separator '|'"),
        (["a", "b", "a b"], "--label_separator ' '"),
        (["['a' 'b']", "['a']"], "no commas"),
        (["[0, 1, 0]", "[1, 1, 0]"], "a 0 or 1 for each"),
    ],
)
def test_tags_never_pass_for_classes(run, models, tmp_path, cells, words):
    if cells:
        pandas.DataFrame({"text": "a", "label": cells}).to_csv(tmp_path / "a.csv")
    run(
        f"--do_train --train_file {'a.csv' if cells else INPUTS / 'glue/tags_joined.csv'}",
        model=models / "bert",
    ).refused(words)


WEIGHTS = torch.tensor([1, 0, 2.5, 1, 0.5, 3])
CLASSES = torch.tensor([0, 1, 1, 1, 1, 0])


def weighted_mean(losses, weights):
    return (losses * weights).sum() / weights.sum()


LOSSES = {
    "": lambda logits: binary_cross_entropy_with_logits(logits, TRUE),
    "--class_weights balanced": lambda logits: binary_cross_entropy_with_logits(
        logits, TRUE, pos_weight=torch.tensor([1, 2, 2])
    ),
    "--label_column_name kind --class_weights balanced": lambda logits: cross_entropy(
        logits, CLASSES, weight=torch.tensor([1.5, 0.75])
    ),
    "--label_column_name kind --class_weights 1,9 --weight_column_name weight": lambda logits: weighted_mean(
        cross_entropy(logits, CLASSES, reduction="none"), WEIGHTS * torch.tensor([1, 9])[CLASSES]
    ),
}


@pytest.mark.parametrize("extra", LOSSES)
def test_training_equals_a_plain_loop_and_evaluation_is_unweighted(run, base, tmp_path, extra):
    pandas.DataFrame(ROWS).assign(weight=WEIGHTS.tolist(), kind=CLASSES.tolist()).to_json(
        tmp_path / "a.jsonl", orient="records", lines=True
    )
    base = zoo.save(tmp_path / "base", "bert", "glue") if "kind" in extra else base
    model = plain.load(base, "glue")
    optimizer = torch.optim.SGD(model.parameters(), plain.RATE)
    for _ in range(2):
        optimizer.zero_grad()
        LOSSES[extra](logits_of(model, base)).backward()
        optimizer.step()
    logits = logits_of(model, base)
    unweighted = cross_entropy(logits, CLASSES) if "kind" in extra else LOSSES[""](logits)
    for ranks, split in (1, ""), (3, "--per_device_train_batch_size 1 --gradient_accumulation_steps 2"):
        data = "--train_file a.jsonl --validation_file a.jsonl --do_eval"
        run(f"{data} {plain.STEPS} {extra} {split}", ranks, base, out=ranks).ok()
        assert plain.gap(plain.load(tmp_path / str(ranks), "glue"), model) < 1e-5
        assert results(tmp_path / str(ranks))["eval_loss"] == pytest.approx(unweighted.item(), abs=1e-5)


def test_thresholds_are_saved_and_used_but_never_score_their_own_rows(run, base, tmp_path):
    shares = logits_of(plain.load(base, "glue"), base).sigmoid().detach().double()
    others = [row | {"text": row["text"] + "\u200b"} for row in ROWS]  # other rows, with the same tokens
    (tmp_path / "others.jsonl").write_text("\n".join(map(json.dumps, others)))
    run(f"--do_eval --do_predict --validation_file {TAGS} --test_file others.jsonl --tune_thresholds", 2).ok()
    chosen = torch.tensor([read(tmp_path / "out/config.json")["label_thresholds"][name] for name in NAMES])
    best = np.max([f1_score(TRUE, shares >= step / 20, average=None) for step in range(1, 20)], axis=0)
    usual, tuned = (f1_score(TRUE, shares >= limit, average="macro") for limit in (0.5, chosen))
    assert usual < tuned == pytest.approx(best.mean())
    scores = results(tmp_path / "out")
    assert (scores["eval_macro_f1"], scores["predict_macro_f1"]) == (usual, tuned)

    assert "tuned on these rows" in run(f"--do_predict --test_file {TAGS}", model="out", out="own").ok().log
    assert results(tmp_path / "own")["predict_macro_f1"] == usual
    first, second = (
        [row["prediction"] for row in lines(tmp_path / out / "predict_predictions.jsonl")]
        for out in ("out", "own")
    )
    assert first == second
    run(f"--do_eval --validation_file {TAGS} --tune_thresholds").refused("holds one already")
    run(f"--train_file {TAGS} {plain.STEPS}", model="out", out="further").ok()
    assert "label_thresholds" not in read(tmp_path / "further/config.json")


def test_marks_are_stored_small_and_a_scripts_fractions_stay_exact(tmp_path):
    cache = Cache(ModelArguments(cache_dir=str(tmp_path)), DataArguments())
    tables = {"train": datasets.Dataset.from_dict({"id": list(map(str, range(1500)))})}

    def tokenize(batch, last, **_):
        labels = [[1.0, last if name == "1499" else 0.0] for name in batch["id"]]
        return {"input_ids": [[1]] * len(labels), "labels": labels}

    marks, fractions = (
        make_features(tokenize, tables, cache, "abc", 8, None, last=n)["train"] for n in (1.0, 0.9)
    )
    assert marks.features["labels"].feature.dtype == "float16" and marks[-1]["labels"] == [1.0, 1.0]
    assert fractions[-1]["labels"] == [1.0, 0.9]
