"""Generation leaves out padding, shared prefixes and finished rows, and gives a row-by-row loop's tokens."""

from collections import Counter

import peft
import pytest
import torch
from transformers import AutoConfig

from tests.helpers import pretend, tiny, zoo
from tests.helpers.launch import alone
from tools.pretend_gpu import KIND
from utils_common.training import decoding, probes

pytestmark = pytest.mark.cpu
START, MOST = list(range(10, 20)), 12
PROMPTS = [START + list(range(30 + number, 30 + 3 * number)) for number in range(9)] + [START, [7, 8]]
STOPS = list(range(0, 400, 6))  # so that rows end at many lengths


def model_of(kind):
    torch.manual_seed(0)
    model = zoo.HEADS["clm"].from_config(zoo.config(kind, vocab_size=400, initializer_range=0.3)).eval()
    model.generation_config.update(eos_token_id=STOPS, pad_token_id=0, repetition_penalty=1.3)
    return model


@pytest.mark.parametrize("kind", zoo.DECODERS)
def test_each_row_is_as_it_is_alone(monkeypatch, kind):
    monkeypatch.setattr(decoding, "SPARE_TOKENS", 3)
    model, seen = model_of(kind), []
    alone = [
        model.generate(torch.tensor([ids]), max_new_tokens=MOST)[0, len(ids) :].tolist() for ids in PROMPTS
    ]
    is_flat = probes.try_flat_passes(model) and probes.shares_prefixes(model)
    ways = probes.ways_to_generate(model, 1 if is_flat else None)
    assert ways == (True, True, 1) or not is_flat
    if not ways.pads:
        pytest.skip("this model generates one row at a time")
    layer = next(part for name, part in model.named_modules() if name.endswith(".1"))
    layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2].numel()))
    rows = decoding.generate(
        model, PROMPTS, model.device, ways, lambda new: new[-1] in STOPS, max_new_tokens=MOST
    )
    width = max(map(len, PROMPTS))
    assert [row[width : width + len(own)] for row, own in zip(rows.tolist(), alone, strict=True)] == alone
    if is_flat:
        assert seen[0] == len({tuple(ids[: end + 1]) for ids in PROMPTS for end in range(len(ids))})
    if ways.drops_rows:
        going = [sum(len(own) > step for own in alone) for step in range(1, len(seen))]
        assert all(live <= held < live * 8 / 7 for live, held in zip(going, seen[1:], strict=True))


def test_the_cache_is_copied_only_when_it_is_full(monkeypatch):
    monkeypatch.setattr(decoding, "SPARE_TOKENS", 4)
    model, keys = model_of("llama"), []
    model.register_forward_hook(lambda _, __, output: keys.append(output.past_key_values.layers[0].keys))
    ways, lengths = probes.ways_to_generate(model, None), {"min_new_tokens": 12, "max_new_tokens": 12}
    keys.clear()
    decoding.generate(model, PROMPTS, model.device, ways, lambda _: False, **lengths)
    assert list(Counter(one.data_ptr() for one in keys).values()) == [5, 5, 2]
    assert keys[-1].untyped_storage().nbytes() == keys[-1].nbytes  # no room is kept past the last token


def sizes_of_batches(folder, settings):
    from utils_common import TrainingArguments
    from utils_common.training.generation import Generator

    model, sizes = model_of("llama"), []
    model.config.max_position_embeddings, generate = 4096, model.generate
    model.generate = lambda **given: sizes.append(len(given["input_ids"])) or generate(**given)
    args = TrainingArguments(str(folder), use_cpu=True, **settings)
    generator = Generator(args, zoo.tokenizer("llama"), 24, [], decoding.Ways(pads=True), is_sharded=False)
    generator.run(model, [[7] * 488] * 17 + [[7] * 8] * 40, None)
    return sizes


def test_batches_fill_a_budget_of_tokens_unless_their_size_is_set(tmp_path):
    assert alone(sizes_of_batches, tmp_path, {}) == [16, 16, 25]
    assert alone(sizes_of_batches, tmp_path, {"per_device_eval_batch_size": 20}) == [20, 20, 17]


def texts_together_and_alone(folder, kind, config, settings):
    from utils_common import TrainingArguments
    from utils_common.training.generation import Generator

    torch.manual_seed(0)
    sizes = tiny.SIZE | {"vocab_size": 400, "initializer_range": 0.3, "num_key_value_heads": 1, "head_dim": 8}
    model = zoo.HEADS["clm"].from_config(AutoConfig.for_model(kind, **sizes | config)).eval()
    model.generation_config.update(**settings)
    args, ways = TrainingArguments(str(folder), use_cpu=True), probes.ways_to_generate(model, None)
    generator = Generator(args, zoo.tokenizer("llama"), MOST, [], ways, is_sharded=False)
    return generator.run(model, PROMPTS, None), [generator.run(model, [ids], None)[0] for ids in PROMPTS]


TUNED = {"floor_scale": 16, "attn_scale": 5.0, "no_rope_layer_interval": 1, "moe_layers": []}


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        ("llama4_text", TUNED | {"intermediate_size_mlp": 32}, {}),  # it scales queries by their column
        ("llama", {}, {"return_dict_in_generate": True}),
        ("llama", {}, {"do_sample": True, "num_return_sequences": 2}),
    ],
)
def test_a_models_own_settings_leave_each_text_as_it_is_alone(tmp_path, kind, config, settings):
    together, each = alone(texts_together_and_alone, tmp_path, kind, config, settings)
    assert together == each


def generations_on(device):
    model = model_of("mistral").to(device)
    assert probes.try_flat_passes(model)
    ways, has_ended = probes.ways_to_generate(model, 1), lambda new: new[-1] in STOPS
    return ways, decoding.generate(
        model, PROMPTS, model.device, ways, has_ended, max_new_tokens=MOST
    ).tolist()


def test_on_the_pretend_gpu():
    assert pretend.alone(generations_on, KIND) == generations_on("cpu")


def adapted(config):
    return lambda model: peft.get_peft_model(model, config).eval()


def configured(**settings):
    return lambda model: (model.generation_config.update(**settings), model)[1]


@pytest.mark.parametrize(
    "change",
    [
        configured(guidance_scale=1.5),
        configured(prefill_chunk_size=16),
        configured(min_length=24),
        configured(no_repeat_ngram_size=2, sequence_bias=[[[10], 30.0]]),
        adapted(
            peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[12], init_lora_weights=False)
        ),
        adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids")
def test_unusual_settings_and_adapters_give_what_they_do_alone(change):
    model = change(model_of("llama"))
    alone = [
        model.generate(
            input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=MOST
        )
        for ids in PROMPTS
    ]
    ways = probes.ways_to_generate(model, 1 if probes.try_flat_passes(model) else None)
    for batch in [PROMPTS] if ways.pads else [[ids] for ids in PROMPTS]:
        rows = decoding.generate(
            model, batch, model.device, ways, lambda new: new[-1] in STOPS, max_new_tokens=MOST
        )
        for ids, row in zip(batch, rows[:, max(map(len, batch)) :], strict=True):
            own = alone[PROMPTS.index(ids)][0, len(ids) :]
            assert row[: len(own)].equal(own)
