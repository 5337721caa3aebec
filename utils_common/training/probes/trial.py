"""What all probes share: made-up rows, a pass that leaves no trace, and how close counts as equal.

Probes run with the device, kernels and autocast of the run. Inputs of one shape round alike in any
precision, so comparing them shows the faintest leak. Inputs of two shapes are compared in `least_rounding`.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from ... import anatomy, devices, private
from ...console import log

LENGTH, PADDING = 11, 6  # odd and uneven, so that pooling by twos shows
# Of the largest output. Rounding stays well below, and a leak in a trained model is well above.
TOLERANCE, HALF_TOLERANCE = 1e-4, 5e-2


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """No dropout, no warnings about our odd rows, and no trace in the modes or the random numbers."""
    modes, verbosity = {part: part.training for part in model.modules()}, transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    model.eval()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        for part, was_training in modes.items():
            part.training = was_training


@contextmanager
def failure_means_no() -> Iterator[None]:
    """A model may fail a probe in any way. `--log_level debug` shows how."""
    try:
        yield
    except Exception:
        log.debug("A probe has failed:", exc_info=True)


@contextmanager
def least_rounding(model: PreTrainedModel) -> Iterator[float]:
    """Switch off autocast and TF32 where the model allows it. Yields the tolerance for what is left."""
    if model.dtype.itemsize >= 4:
        has_autocast = torch.is_autocast_enabled(model.device.type)
        with devices.full_precision(model.device), without_own_autocast(model):
            if not (has_autocast and fails(model, made_up_row(model))):  # a kernel may need half precision
                yield TOLERANCE
                return
    yield HALF_TOLERANCE


def without_own_autocast(model: nn.Module) -> AbstractContextManager:
    """An earlier Trainer leaves its autocast on the model."""
    plain = private.forward_without_autocast(model)
    return anatomy.replaced(model, plain) if plain else nullcontext()


def equal_rounding(model: PreTrainedModel) -> AbstractContextManager[float]:
    """Yields the tolerance for inputs of one shape. Experts get other shares of them, and round by those."""
    return least_rounding(model) if has_setting(model, "_experts") else nullcontext(TOLERANCE)


@contextmanager
def visiting(model: nn.Module, device: torch.device, dtype: torch.dtype = torch.bool) -> Iterator[None]:
    """Run a model that waits on the CPU on `device`, and in `dtype` at least. It goes a layer at a time."""
    is_there = devices.is_cpu(device) or not all(devices.is_cpu(one.device) for one in model.parameters())
    if is_there and all(one.dtype.itemsize >= dtype.itemsize for one in model.parameters()):
        yield
        return

    def move(parts: list[nn.Module], back: ExitStack) -> None:
        for tensor in {one for part in parts for one in (*part.parameters(False), *part.buffers(False))}:
            back.callback(setattr, tensor, "data", tensor.data)
            is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize < dtype.itemsize
            tensor.data = tensor.data.to(device, dtype if is_narrow else None)

    with ExitStack() as at_end:
        move(outside_layers(model), at_end)
        for layer in _layers(model):
            back = at_end.enter_context(ExitStack())
            at_end.enter_context(
                layer.register_forward_pre_hook(lambda part, _, back=back: move(list(part.modules()), back))  # type: ignore[misc]
            )
            at_end.enter_context(
                layer.register_forward_hook(lambda *_, back=back: back.close(), always_call=True)
            )
        yield


def _layers(model: nn.Module) -> list[nn.Module]:
    names = {name for part in model.modules() for name in private.layer_class_names(part)}
    return [part for part in model.modules() if type(part).__name__ in names and not _embeds(part)]


def outside_layers(model: nn.Module) -> list[nn.Module]:
    inside = {part for layer in _layers(model) for part in layer.modules()}
    return [part for part in model.modules() if part not in inside]


def _embeds(part: nn.Module) -> bool:
    """The embedding stays on the device, because a model tells its device by its first weight."""
    return any(isinstance(inner, nn.Embedding) for inner in part.modules())


def reads_tokens(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and "input_ids" in inspect.signature(model.forward).parameters


def end_token(model: PreTrainedModel) -> int | None:
    """An encoder-decoder classifier reads its answer there."""
    end = getattr(model.config, "eos_token_id", None)
    return end if model.config.is_encoder_decoder and isinstance(end, int) else None


def made_up_row(model: PreTrainedModel, length: int = LENGTH, seed: int = 0) -> Tensor:
    config = model.config.get_text_config()
    size = getattr(config, "vocab_size", 100)
    special = [value for name, value in vars(config).items() if name.endswith(("token_id", "token_index"))]
    middle = range(size // 4, size // 4 + min(size // 2, 500))
    plain = torch.tensor([token for token in middle if token not in special])
    ids = plain[torch.randint(len(plain), (1, length), generator=torch.Generator().manual_seed(seed))]
    if (end := end_token(model)) is not None:
        ids[0, -1] = end
    return ids.to(model.device)


def output_of(model: nn.Module, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    # `forward` itself, so that nothing is compiled for these rows.
    output = model.forward(input_ids=ids, attention_mask=torch.ones_like(ids) if mask is None else mask)
    per_row = (part for part in output[:] if isinstance(part, Tensor) and part.ndim)  # not a router's loss
    return next(per_row)


def fails(model: nn.Module, ids: Tensor) -> bool:
    try:
        output_of(model, ids)
    except Exception:  # a model may want further inputs, and says so in its own way
        return True
    return False


def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first.float() - second.float()).abs().max() > tolerance * first.abs().max())


def adapter_counts_places(model: nn.Module) -> bool:
    """Whether an adapter lengthens the rows, or acts only from a place in each."""
    config = getattr(model, "active_peft_config", None)
    return any(getattr(config, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens"))


def has_setting(model: PreTrainedModel, ending: str) -> bool:
    return any(value for name, value in vars(model.config.get_text_config()).items() if name.endswith(ending))
