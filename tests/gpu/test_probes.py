"""The probes run as the run's rows will. Rounding does not pass for a leak, nor a leak for rounding."""

import pytest
import torch

from tests.helpers import pretend, tiny, zoo
from tools.pretend_gpu import KIND
from utils_clm import ClmTrainer
from utils_common.training import probes
from utils_common.training.loop import setup

pytestmark = pytest.mark.cpu
PRECISIONS = ["tf32", "bf16"]


def model_of(kind, task="glue"):
    torch.manual_seed(0)
    return zoo.HEADS[task].from_config(zoo.config(kind, initializer_range=0.3))


def findings(trainer):
    return trainer.passes.traits.takes_padding, trainer.passes.is_flat


def generates_with_padding(trainer):
    with trainer.probing():
        return probes.ways_to_generate(trainer.model, None).pads


def probe_sound_models(folder, precision):
    found = [
        findings(tiny.trainer(folder, model_of(kind), **{precision: True})) for kind in ("bert", "roberta")
    ]
    for kind in ("llama", "mixtral"):
        trainer = tiny.trainer(folder, model_of(kind, "clm"), ClmTrainer, **{precision: True})
        found.append((generates_with_padding(trainer), trainer.passes.is_flat and trainer.slices_head))
    used, types = tiny.trainer(folder, model_of("bert"), **{precision: True}), []
    used.evaluate(tiny.rows(2))  # this leaves autocast on the model
    hook = used.model.classifier.register_forward_hook(lambda _, __, out: types.append(out.dtype))
    with hook, used.probing(), probes.trial.least_rounding(used.model):
        probes.trial.output_of(used.model, probes.trial.made_up_row(used.model))
    assert types[-1] == torch.float32
    return [*found, findings(tiny.trainer(folder, used.model, **{precision: True}))]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_does_not_pass_for_a_leak(tmp_path, precision):
    assert pretend.alone(probe_sound_models, tmp_path, precision) == [(True, True)] * 5


def in_low_precision():
    return torch.is_autocast_enabled(KIND) or torch.backends.cuda.matmul.fp32_precision == "tf32"


LEAKS = {
    "from the next token": lambda out: out + out.roll(-1, 1) / 30,
    "of the width": lambda out: out + out.shape[1] * torch.arange(out.shape[2], device=out.device) / 1e4,
    "in the run's kernels alone": lambda out: out + out.roll(-1, 1) / 30 * in_low_precision(),
}


def probe_leaking_models(folder, precision):
    found = {}
    for name, leak in LEAKS.items():
        model = model_of("bert")
        model.bert.encoder.layer[-1].output.register_forward_hook(lambda _, __, out, leak=leak: leak(out))
        found[name] = findings(tiny.trainer(folder, model, **{precision: True}))
    for kind in ("convbert", "mobilebert"):
        found[kind] = findings(tiny.trainer(folder, model_of(kind), **{precision: True}))
    hybrid = tiny.trainer(folder, model_of("lfm2", "clm"), ClmTrainer, **{precision: True})
    with pytest.raises(ValueError, match="sees the tokens"):
        tiny.trainer(folder, model_of("bert", "clm"), ClmTrainer, **{precision: True})
    return found, hybrid.passes.is_flat


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_faint_leak_is_still_caught(tmp_path, precision):
    found, is_flat = pretend.alone(probe_leaking_models, tmp_path, precision)
    assert found == dict.fromkeys([*LEAKS, "convbert", "mobilebert"], (False, False)) and not is_flat


def watch_the_probes(folder, settings):
    """For each pass through the second layer: its device, autocast, and where the first layer is."""
    model, seen = model_of("llama", "clm"), set()
    first, second = model.model.layers

    def note(_, given):
        seen.add(
            (given[0].device.type, torch.is_autocast_enabled(KIND), first.mlp.up_proj.weight.device.type)
        )

    second.mlp.register_forward_pre_hook(note)
    parts = {"eval_dataset": tiny.rows(4, language_model=True)}
    trainer = tiny.trainer(folder, model, ClmTrainer, parts, bf16=True, **settings)
    generates_with_padding(trainer)
    setup.agree_on_model(trainer)
    return seen, trainer.passes.is_flat, {weight.device.type for weight in model.state_dict().values()}


@pytest.mark.parametrize(("settings", "home"), [({}, KIND), ({"bf16_full_eval": True}, "cpu")])
def test_probes_run_on_the_device_under_autocast_also_if_the_model_waits_on_the_cpu(tmp_path, settings, home):
    """It does until FSDP shards it, and under --bf16_full_eval."""
    seen, is_flat, places = pretend.alone(watch_the_probes, tmp_path, settings)
    assert seen == {(KIND, True, home), (KIND, False, home)} and is_flat and places == {home}
