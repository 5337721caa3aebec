"""Flat passes change no result, keep padding out of the layers, and are refused where rows would mix."""

import types

import pytest
import torch
import transformers

from tests.helpers import plain, tiny, zoo
from tests.helpers.launch import alone, edited, script, slow, weight_gap
from utils_common import PadCollator, Trainer, TrainingArguments
from utils_common.batching import attention, batches, flat
from utils_common.dropout import dropout
from utils_common.training import probes

pytestmark = pytest.mark.cpu
FLAT = [
    "bert",
    "distilbert",
    "roberta",
    "modernbert",
    "gpt2",
    "opt",
    "llama",
    "mistral",
    "gemma3_text",
    "qwen3",
]


def model_of(kind):
    torch.manual_seed(0)
    return (
        zoo.HEADS["clm" if kind in zoo.DECODERS else "qa"]
        .from_config(zoo.config(kind, vocab_size=400))
        .eval()
    )


@pytest.mark.parametrize("kind", FLAT)
def test_only_real_tokens_reach_a_layer_and_each_row_is_as_it_is_alone(kind):
    model, rows = model_of(kind), [{"input_ids": row["input_ids"]} for row in tiny.rows(6, longest=100)]
    expected = [model(torch.tensor([row["input_ids"]]))[0][0] for row in rows]
    assert probes.try_flat_passes(model)
    seen, batch = [], PadCollator(0)(rows)
    for part in flat.layers_of(model).modules():
        if hasattr(part, "weight") and part.weight is not None and part.weight.ndim == 2:
            part.register_forward_pre_hook(lambda _, given: seen.append(given[0][..., 0].numel()))
    plan = {flat.KEYWORD: flat.plan_for(batch["attention_mask"])}
    for line, row in zip(model(**batch, **plan)[0], expected, strict=True):
        torch.testing.assert_close(line[: len(row)], row, atol=1e-5, rtol=0)
    assert set(seen) == {batch["attention_mask"].sum().item()}
    assert {len(states) for states in model(**batch, **plan, output_hidden_states=True).hidden_states} == {6}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["lfm2", "jamba", "deberta-v2", "falcon", "bert"])
def test_a_model_that_would_leak_between_rows_is_kept_off_them(kind, dtype):
    model, ids = model_of(kind).to(dtype), torch.arange(5, 25)[None]
    if kind == "bert":  # a faint trace of the token before
        model.bert.encoder.layer[0].output.register_forward_hook(
            lambda _, __, out: out + out.roll(1, 1) / 100
        )
    before = model(ids)[0]
    assert not probes.try_flat_passes(model)
    assert torch.equal(model(ids)[0], before)


def test_a_gpu_takes_a_step_of_short_rows_in_one_pass():
    lengths = torch.randint(3, 60, (32,), generator=torch.Generator().manual_seed(0))
    assert len(batches.split_step(lengths.tolist(), 1, 32, batches.GPU)) == 1


@pytest.mark.parametrize(
    "extra",
    [slow("--gradient_checkpointing"), "--fsdp --gradient_checkpointing", "--use_peft --lora_dropout 0"],
)
def test_they_give_the_weights_of_padded_passes(tmp_path, extra):
    base, data = zoo.save(tmp_path / "base", "llama", "qa"), plain.write_data(tmp_path / "a.jsonl", "qa")
    padded = edited("qa", tmp_path / "mine.py", "takes_flat_passes = True", "takes_flat_passes = False")
    for name, program in ("flat", "qa"), ("padded", padded):
        log = (
            script(
                program,
                f"--model_name_or_path {base} {data} {plain.STEPS} {extra} --output_dir {tmp_path}/{name}",
                2,
            )
            .ok()
            .log
        )
        assert f"Passes: {name}" in log
    assert weight_gap(tmp_path / "flat", tmp_path / "padded") < 1e-6
    assert not any(attention.NAME in path.read_text() for path in (tmp_path / "flat").glob("*config.json"))


def which_are_flat(folder):
    class Mine(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    return [tiny.trainer(folder, kind=kind).passes.is_flat for kind in (Trainer, Mine)]


def test_a_loss_of_your_own_keeps_padded_passes(tmp_path):
    assert alone(which_are_flat, tmp_path) == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        "model(**{name: value.repeat(1, 1) for name, value in self.model_inputs(inputs).items()})",
        "model(**self.model_inputs(inputs) | {'attention_mask': inputs['attention_mask'] * 0 + 1})",
    ],
)
def test_an_edited_loss_that_they_would_change_keeps_padded_passes(flags, tmp_path, call):
    mine = edited("glue", tmp_path / "mine.py", "model(**self.model_inputs(inputs))", call)
    command = f"{flags('glue')} {plain.STEPS} --output_dir {tmp_path}"
    assert "padded after all" in script(mine, f"{command}/mine").ok().log
    script(edited(mine, tmp_path / "off.py", "passes = True", "passes = False"), f"{command}/off").ok()
    assert weight_gap(tmp_path / "mine", tmp_path / "off") == 0


def test_attention_under_dropout_keeps_float32_inside_as_torchs_does():
    torch.manual_seed(0)
    layer, parts = types.SimpleNamespace(is_causal=True), (5 * torch.randn(3, 1, 2, 200, 16)).bfloat16()
    exact = torch.nn.functional.scaled_dot_product_attention(*parts.double(), is_causal=True).transpose(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = attention._attention(None, layer, *parts, None, dropout=1e-30)
    torch.testing.assert_close(found, exact.bfloat16(), atol=1e-3, rtol=1e-2)


def losses_of_two_trainings(folder):
    class Mine(Trainer):
        loss_is_plain_mean = takes_flat_passes = True

        def compute_loss(self, model, inputs, **_):
            """It looks inside the layers, where a flat pass has only one row."""
            seen = []
            with flat.layers_of(model)[0].output.register_forward_hook(lambda _, __, out: seen.append(out)):
                model(**self.model_inputs(inputs))
            return seen[0][:, 0, 0].mean()

    args = TrainingArguments(str(folder), max_steps=1, save_strategy="no", use_cpu=True)
    trainer = Mine(
        args=args, model_init=lambda: tiny.bert(), data_collator=PadCollator(0), train_dataset=tiny.rows(8)
    )
    return [(trainer.train().training_loss, trainer.passes.is_flat) for _ in range(2)]


def test_the_loss_is_probed_again_with_each_new_model(tmp_path):
    first, second = alone(losses_of_two_trainings, tmp_path)
    assert first == second and not first[1]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_attention_under_dropout_leaves_out_the_future_and_nothing_else(monkeypatch, kind):
    rate = {"gpt2": "attn_pdrop", "llama": "attention_dropout", "bert": "attention_probs_dropout_prob"}[kind]
    own = {"gpt2": {"scale_attn_by_inverse_layer_idx": True}, "llama": {"num_key_value_heads": 1}}
    config = zoo.config(kind, vocab_size=400, initializer_range=0.3, **{rate: 1e-30}, **own.get(kind, {}))
    model = transformers.AutoModel.from_config(config).train()
    ids, dropped = torch.arange(5, 47).view(2, 21), []

    def output_and_gradient():
        output = model(ids)[0]
        return output, torch.autograd.grad(output[..., 0].sum(), model.get_input_embeddings().weight)

    def counting(shares, p):
        dropped.append((*shares.shape[2:], p))
        return dropout(shares, p)

    expected = output_and_gradient()
    assert probes.try_attention(model)
    monkeypatch.setattr(attention, "QUERIES_AT_A_TIME", 10)
    monkeypatch.setattr(attention, "dropout", counting)
    torch.testing.assert_close(output_and_gradient(), expected, atol=1e-4, rtol=1e-4)
    assert dropped == 2 * ([] if kind == "bert" else [(10, 10, 1e-30), (10, 20, 1e-30), (1, 21, 1e-30)])
