"""What all probes share: made-up rows, a pass that leaves no trace, and how close counts as equal."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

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
    plain = torch.tensor(
        [token for token in range(size // 4, size // 4 + min(size // 2, 500)) if token not in special]
    )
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


def differ(first: Tensor, second: Tensor, rounds_coarsely: bool) -> bool:
    tolerance = HALF_TOLERANCE if rounds_coarsely else TOLERANCE
    return bool((first.float() - second.float()).abs().max() > tolerance * first.abs().max())


def is_half(model: PreTrainedModel) -> bool:
    return model.dtype.itemsize < 4


def rounds_by_neighbours(model: PreTrainedModel) -> bool:
    """Rows of one shape round alike, unless experts each get another share of their tokens."""
    return is_half(model) and has_setting(model, "_experts")


def has_setting(model: PreTrainedModel, ending: str) -> bool:
    return any(value for name, value in vars(model.config.get_text_config()).items() if name.endswith(ending))
