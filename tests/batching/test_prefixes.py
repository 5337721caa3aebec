"""A prefix that rows share is computed once, and scores and gradients stay those of a plain loop."""

import copy
import json
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig

from tests.helpers import chats, plain, pretend, tiny, zoo
from tests.helpers.launch import alone, edited, results, script, slow, spawn, weight_gap
from utils_common import PadCollator
from utils_common.batching import batches, flat

pytestmark = pytest.mark.cpu
SYSTEM, OTHER = list(range(10, 34)), list(range(50, 62))  # both are longer than the models' sliding windows
TAILS = [[70, 71, 72, 73], [70, 71, 72, 73], [70, 71], [70, 80, 81, 82, 83, 84], [], [90]]
ROWS = {
    "one prefix": [SYSTEM + tail for tail in TAILS],
    "several": [*(start + tail for tail in TAILS[:4] for start in (SYSTEM, OTHER)), [99, *SYSTEM]],
}
# Their layers also mix tokens outside attention, or have an attention of their own.
NOT_SHARED = {"bloom", "falcon", "gemma2", "jamba", "lfm2", "mamba", "mamba2"}
QUICK, ALL = ["mistral", "gpt2", "gemma3_text", "lfm2"], list(zoo.DECODERS)


def nodes(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def model_of(kind, task="clm"):
    torch.manual_seed(0)
    grouped = {"num_key_value_heads": 1} if kind in ("llama", "mistral") else {}
    return zoo.HEADS[task].from_config(zoo.config(kind, vocab_size=400, **grouped))


def plain_loss(model, rows):
    ids = [torch.tensor(row) for row in rows]
    return cross_entropy(
        torch.cat([model(one[None]).logits[0, :-1] for one in ids]), torch.cat([one[1:] for one in ids])
    )


def count_tokens_in_the_layers(model):
    seen = []
    if (layers := flat.layers_of(model)) is not None:
        layers[-1].register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2].numel()))
    return seen


def gaps_from_a_plain_loop(folder, kinds, ranks, **settings):
    """For each model and set of rows: the gap in the score, that in the gradient, and the tokens computed."""
    from utils_clm import ClmTrainer

    found = {}
    for kind, (name, rows) in ((kind, case) for kind in kinds for case in ROWS.items()):
        expected = copy.deepcopy(model := model_of(kind))
        (loss := plain_loss(expected, rows)).backward()
        torch.optim.SGD(expected.parameters(), 1).step()
        data = [{"input_ids": row, "labels": row, "bytes": 1, "rows": 1} for row in rows]
        sizes = {"per_device_train_batch_size": 10 // ranks, "per_device_eval_batch_size": 10 // ranks}
        step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no"}
        own = {"train_dataset": data}
        trainer = tiny.trainer(folder / f"{kind} {name}", model, ClmTrainer, own, **sizes | step | settings)
        trainer.evaluate(data[:1])  # the loss's probe is not to be counted
        seen = count_tokens_in_the_layers(model)
        score, tokens = trainer.evaluate(data)["eval_loss"], sum(seen)
        trainer.train()
        found[kind, name] = abs(score - loss.item()), plain.gap(model.cpu(), expected), tokens
    return found


@pytest.mark.parametrize(("kinds", "ranks"), [(QUICK, 1), (QUICK[:2], 2), slow(ALL, 1), slow(ALL, 2)])
def test_scores_and_gradients_equal_a_plain_loop(tmp_path, kinds, ranks):
    found = spawn(ranks, gaps_from_a_plain_loop, tmp_path, kinds, ranks, timeout=300).ok().values
    for (kind, name), (score_gap, gradient_gap, _) in found[0].items():
        assert score_gap < 1e-5 and gradient_gap < 1e-5, (kind, name)
        tokens = sum(one[kind, name][2] for one in found)
        assert (tokens < sum(map(len, ROWS[name]))) == (kind not in NOT_SHARED), (kind, name)
        assert tokens == nodes(ROWS[name]) or kind in NOT_SHARED or ranks > 1


def on_a_gpu_with_checkpointing(folder):
    flat.LAUNCHES_COST = 1
    return gaps_from_a_plain_loop(folder, ["mistral"], 1, gradient_checkpointing=True)


def test_on_the_pretend_gpu_with_gradient_checkpointing(tmp_path):
    for (_, name), (*gaps, tokens) in pretend.alone(on_a_gpu_with_checkpointing, tmp_path).items():
        assert max(gaps) < 1e-5 and tokens == nodes(ROWS[name])


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_plan_has_one_token_for_each_prefix(side):
    chance = random.Random(0)
    for _ in range(200):
        start = chance.choices([1, 2], k=chance.randrange(12))
        rows = [
            start + chance.choices([1, 2], k=chance.randrange(1, 6)) for _ in range(chance.randrange(1, 6))
        ]
        batch = PadCollator(1, 20, side)([{"input_ids": row} for row in rows])
        plan = flat.plan_for(batch["attention_mask"], batch["input_ids"])
        lines = [
            line[mask.bool()].tolist() for line, mask in zip(plan.rows, batch["attention_mask"], strict=True)
        ]
        pairs = {
            (tuple(row[: n + 1]), line[n])
            for row, line in zip(rows, lines, strict=True)
            for n in range(len(row))
        }
        assert len(plan.real) == nodes(rows) == len(pairs) == len({token for _, token in pairs})
        assert plan.rows.flatten()[plan.real].tolist() == list(range(nodes(rows)))


def test_rows_that_begin_alike_go_together_and_a_long_prefix_leaves_them_room():
    ids = [np.array([number % 2] * 3000 + [9 + number] * (20 + number)) for number in range(16)]
    lengths = list(map(len, ids))
    step = batches.split_step(lengths, 1, 8, costs := batches.PassCosts(64, 1024, 1024, is_flat=True), ids)
    for passes in step, list(batches.evaluation_batches(lengths, 8, costs, True, ids)):
        assert sorted(map(sorted, passes)) == [list(range(0, 16, 2)), list(range(1, 16, 2))]
    assert len(batches.split_step(lengths, 1, 8, costs)) == 16


def scores_of_a_classifier(folder, kind, side):
    model = model_of(kind, "glue").eval()
    model.config.pad_token_id = 0
    rows = ROWS["one prefix"]
    expected = torch.cat([model(torch.tensor([row])).logits for row in rows]).detach()
    trainer = tiny.trainer(folder, model)
    trainer.data_collator = PadCollator(0, side=side)
    data = [{"input_ids": row, "labels": 0} for row in rows]
    trainer.predict(data[:1])
    seen = count_tokens_in_the_layers(model)
    return np.abs(trainer.predict(data).predictions - expected.numpy()).max(), sum(seen)


@pytest.mark.parametrize(("kind", "side"), [("llama", "right"), ("llama", "left"), ("bert", "right")])
def test_a_classifier_shares_only_if_it_is_causal_and_the_positions_are_equal(tmp_path, kind, side):
    gap, tokens = alone(scores_of_a_classifier, tmp_path, kind, side)
    rows = ROWS["one prefix"]
    assert gap < 1e-5 and tokens == (
        nodes(rows) if (kind, side) == ("llama", "right") else sum(map(len, rows))
    )


@pytest.fixture
def command(tmp_path):
    system = {"role": "system", "content": " ".join(plain.TEXTS)}
    rows = [
        {"messages": [system, *chats.talk(text, text[::-1][:9])], "w": n}
        for n, text in enumerate(plain.TEXTS)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = f"--train_file {tmp_path}/a.jsonl --validation_file {tmp_path}/a.jsonl --do_eval"
    return f"--model_name_or_path {chats.save(tmp_path / 'base')} {data} {plain.STEPS}"


def same_as_padded(program, command, folder, ranks=1):
    """Run a script with flat passes and without. Returns the first's log."""
    log = script(program, f"{command} --output_dir {folder}/flat", ranks).ok().log
    padded = edited(program, folder / "padded.py", "passes = True", "passes = False")
    assert "prefixes" not in script(padded, f"{command} --output_dir {folder}/padded", ranks).ok().log
    assert weight_gap(folder / "flat", folder / "padded") < 1e-6
    assert results(folder / "flat") == pytest.approx(results(folder / "padded"), rel=1e-5)
    return log


@pytest.mark.parametrize("extra", ["--use_peft --lora_dropout 0", slow("--streaming"), slow("--fsdp")])
def test_the_log_gives_the_share_that_was_saved(command, tmp_path, extra):
    log = same_as_padded("clm", f"{command} {extra}", tmp_path, ranks=2)
    found = dict(re.findall(r"(\w+): shared prefixes saved (\d+)%", log))
    assert 50 < int(found["Training"]) < int(found["Evaluation"]) < 6 / 7 * 100


LOSS = "        return self.next_token_loss(model, inputs, weights=None)"
LATE = "if w.shape[1] > 40:"  # which no probe's rows are
HOOK = "model.get_input_embeddings().register_forward_hook(lambda _, __, out: out * (1 + w[..., None]))"
EDITS = {
    "in place": f"{LATE} inputs['input_ids'][:, 3] = w[:, 0] + 20",
    "new tokens": f"{LATE} inputs = inputs | {{'input_ids': (inputs['input_ids'] + w) % 400}}",
    "a further input": f"{LATE} inputs = inputs | {{'position_ids': (1 + w).cumsum(1)}}",
    "a hook": f"with {HOOK}:\n    {LOSS}",
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_loss_that_makes_equal_prefixes_differ_is_not_cheated(command, tmp_path, edit):
    changes = (
        LOSS,
        f"        w = inputs['w'].long()\n        {EDITS[edit]}\n{LOSS}",
        "extra_columns = ()",
        "extra_columns = ('w',)",
    )
    assert "Training: shared" not in same_as_padded(
        edited("clm", tmp_path / "mine.py", *changes), command, tmp_path
    )


def passes_of_a_step(folder, kind, task, rows, collator=None, claim=True, **settings):
    """Each training pass's rows, and the tokens that its layers get."""
    from utils_clm import ClmTrainer
    from utils_common import Trainer

    class Mine(ClmTrainer if task == "clm" else Trainer):
        loss_is_plain_mean = claim

    config = zoo.config("llama", vocab_size=400, max_position_embeddings=2048, pad_token_id=0).to_dict()
    model = zoo.HEADS[task].from_config(
        AutoConfig.for_model(**config | {"model_type": kind, "logits_scaling": 2})
    )
    data = [{"input_ids": row, "labels": row if task == "clm" else 0, "bytes": 1, "rows": 1} for row in rows]
    trainer = tiny.trainer(
        folder, model, Mine, {"train_dataset": data}, max_steps=1, save_strategy="no", **settings
    )
    trainer.data_collator, seen = collator or trainer.data_collator, []
    note = lambda layer, given: seen.append(given[0].shape[:2].numel()) if layer.training else None  # noqa: E731
    flat.layers_of(model)[-1].register_forward_pre_hook(note)
    trainer.train()
    return seen


def twice(rows):
    return PadCollator(0)(rows * 2)


LONG = [[7] * 600 + [8 + number] * (1 + number) for number in range(4)]


@pytest.mark.parametrize(
    ("kind", "task", "rows", "own", "expected"),
    [
        ("llama", "clm", LONG, {}, [610]),
        ("llama", "clm", [SYSTEM + [70], SYSTEM + [71]], {"bf16": True}, [26]),
        ("llama", "glue", list(map(tuple, LONG)), {}, [610]),
        ("granite", "clm", LONG, {}, [604, 603, 602, 601]),  # it scales its logits, and so makes them all
        ("llama", "glue", LONG, {"collator": PadCollator(0, side="left")}, [604, 603, 602, 601]),
        ("llama", "glue", [SYSTEM], {"collator": twice}, [48]),
        ("llama", "glue", [SYSTEM, SYSTEM], {"claim": False}, [48]),
    ],
)
def test_a_pass_grows_only_where_sharing_saves_memory_and_no_noise_is_lost(
    tmp_path, kind, task, rows, own, expected
):
    assert alone(partial(passes_of_a_step, tmp_path, kind, task, rows, **own)) == expected


def logits_under_masks_with_holes(folder):
    model = model_of("gpt2", "glue").eval()
    model.config.pad_token_id = 0
    rows = [
        {"input_ids": ids, "attention_mask": np.sign(ids).tolist(), "labels": 0}
        for ids in ([5, 0, 6, 7, 8], [5, 6, 0, 7, 9])
    ]
    expected = torch.cat([model(**PadCollator(0)([row])).logits for row in rows])
    return tiny.trainer(folder, model).predict(rows).predictions, expected.detach().numpy()


def test_equal_tokens_in_other_columns_are_not_shared(tmp_path):
    np.testing.assert_allclose(*alone(logits_under_masks_with_holes, tmp_path), atol=1e-5)
