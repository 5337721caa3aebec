"""A loss for each document, packed or on its own."""

import json
import random

import pytest
import torch
import transformers

from tests.helpers import plain, tiny
from tests.helpers.launch import lines, results, script, slow
from utils_clm.packing import pack

SIZE = 32
GENERATOR = random.Random(0)
TEXTS = [" ".join(GENERATOR.choices(tiny.WORDS, k=words)) for words in (2, 0, 5, 30, 1, 3)]


def token_losses(model, ids):
    """For each token, None if it starts a block."""
    found = []
    for block in torch.tensor(ids).split(SIZE):
        logits = model(block[None]).logits[0, :-1]
        found += [None, *torch.nn.functional.cross_entropy(logits, block[1:], reduction="none")]
    return found


def losses_by_document(model, is_packed):
    documents = [[*tiny.byte_level().encode(text), 0] if text else [] for text in TEXTS]
    together = iter(token_losses(model, sum(documents, [])))
    each = (
        [next(together) for _ in ids] if is_packed else ids and token_losses(model, ids) for ids in documents
    )
    return [[loss for loss in losses if loss is not None] for losses in each]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("ranks", "is_packed", "extra"),
    [
        (2, True, ""),
        (3, False, ""),
        (1, False, "--streaming"),
        slow(1, True, "--streaming"),
        slow(3, True, ""),
        slow(2, False, ""),
    ],
)
def test_training_and_each_documents_loss_equal_a_plain_loop(models, tmp_path, ranks, is_packed, extra):
    (data := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"id": f"d{n}", "text": one}) + "\n" for n, one in enumerate(TEXTS))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "gpt2")
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), losses_by_document(model, is_packed)
    torch.stack(sum(before, [])).mean().backward()
    optimizer.step()
    command = (
        f"--model_name_or_path {models}/gpt2 --train_file {data} --validation_file {data} --do_train "
        f"--do_eval --block_size {SIZE} --packing {is_packed} --max_steps 1 --optim sgd --learning_rate 0.1 "
        f"--max_grad_norm 0 --per_device_train_batch_size 16 {extra} --output_dir {tmp_path}/out"
    )
    script("clm", command, ranks).ok()
    assert plain.gap(plain.load(tmp_path / "out", "clm"), model) < 1e-5
    expected = [
        {
            "id": f"d{n}",
            "line": n + 1,
            "loss": torch.stack(one).mean().item() if one else None,
            "tokens": len(one),
        }
        for n, one in enumerate(losses_by_document(model, is_packed))
    ]
    assert lines(tmp_path / "out/eval_predictions.jsonl") == [
        pytest.approx(one, abs=1e-5) for one in expected
    ]
    assert results(tmp_path / "out")["eval_samples"] == len(TEXTS)


def test_a_document_that_just_fills_its_blocks_leaves_no_block_without_a_target():
    pieces = [{"ids": range(5), "bytes": [1] * 5, "rows": 1}] * 2
    assert [(len(row["input_ids"]), row["rows"]) for row in pack(pieces, 4, 4, apart=True)] == [(4, 1)] * 2
