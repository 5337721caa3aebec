"""--doc_stride: a document's logits are the mean of its windows'."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from tests.helpers import plain, tiny
from tests.helpers.launch import alone, lines, results, script, slow

WINDOWS = "--max_seq_length 16 --doc_stride 4 --max_windows 5"


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def documents(is_pair=False):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(tiny.WORDS, k=words)) for words in (3, 14, 15, 25, 40, 90, 33)]
    second = {"text_pair": "a real joy"} if is_pair else {}
    return [
        {"text": text, **second, "label": ["NEGATIVE", "POSITIVE"][n % 2]} for n, text in enumerate(texts)
    ]


def plain_logits(model, rows):
    """With the tokenizer's own windows, each on its own."""
    tokenizer, found = tiny.wordpiece(), []
    cutting = {"truncation": "only_first", "max_length": 16, "stride": 4, "return_overflowing_tokens": True}
    for row in rows:
        windows = tokenizer(row["text"], row.get("text_pair"), **cutting)["input_ids"][:5]
        found.append(torch.cat([model(torch.tensor([ids])).logits for ids in windows]).mean(0))
    return torch.stack(found)


def served(folder, rows):
    import run_glue

    return run_glue.load_predictor(folder)(rows)


@pytest.mark.cpu
@pytest.mark.parametrize(("ranks", "is_pair"), [(1, True), slow(2, False), (3, False)])
def test_training_scores_and_the_predictor_equal_a_plain_loop(models, tmp_path, ranks, is_pair):
    data, out = write(tmp_path / "a.jsonl", rows := documents(is_pair)), tmp_path / "out"
    files = f"--train_file {data} --validation_file {data} --do_train --do_eval --output_dir {out}"
    step = "--max_steps 1 --optim sgd --learning_rate 0.1 --max_grad_norm 0 --per_device_train_batch_size 7"
    log = script("glue", f"--model_name_or_path {models}/sentiment {files} {step} {WINDOWS}", ranks).ok().log
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models / "sentiment")
    true, optimizer = torch.arange(7) % 2, torch.optim.SGD(model.parameters(), 0.1)
    torch.nn.functional.cross_entropy(plain_logits(model, rows), true).backward()
    optimizer.step()
    assert plain.gap(plain.load(out, "glue"), model) < 1e-5
    logits = plain_logits(model, rows).detach()
    assert results(out)["eval_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, true).item(), abs=1e-5
    )
    assert results(out)["eval_samples"] == 7 and f"{1 + is_pair} truncated to 5 windows" in log
    unlabelled = [{name: row[name] for name in row if name != "label"} for row in rows]
    again = (
        f"--do_predict --test_file {write(tmp_path / 'b.jsonl', unlabelled)} --output_dir {tmp_path}/again"
    )
    script("glue", f"--model_name_or_path {out} {again}").ok()  # the folder remembers its windows
    for records in (lines(tmp_path / "again/predict_predictions.jsonl"), alone(served, out, rows)):
        shares = [list(one["probabilities"].values()) for one in records]
        np.testing.assert_allclose(shares, logits.softmax(1), atol=1e-5)
    card = (out / "README.md").read_text().split("```python")[1].partition("```")[0]
    exec(card.replace('"."', repr(str(out))).replace('"Your text."', repr(rows[4]["text"])), names := {})
    assert len(names["windows"]["input_ids"]) == 4


@pytest.mark.parametrize(("windows", "learns"), [("--doc_stride 4", True), slow("", False)])
def test_a_late_deciding_word_is_learnt_only_with_windows(models, tmp_path, windows, learns):
    generator = random.Random(0)
    for name, count in ("train", 200), ("dev", 100):
        starts = (" ".join(generator.choices(tiny.WORDS[:9], k=30)) for _ in range(count))
        rows = [
            {"text": f"{start} {('awful', 'joy')[n % 2]}", "label": n % 2} for n, start in enumerate(starts)
        ]
        write(tmp_path / f"{name}.jsonl", rows)
    command = (
        f"--model_name_or_path {models}/bert --train_file train.jsonl --validation_file dev.jsonl {windows}"
    )
    script(
        "glue",
        f"{command} --do_train --do_eval --max_seq_length 16 --learning_rate 0.01 --max_steps 150",
        cwd=tmp_path,
    ).ok()
    accuracy = results(tmp_path / "trainer_output")["eval_accuracy"]
    assert accuracy > 0.95 if learns else accuracy < 0.65
