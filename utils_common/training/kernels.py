"""transformers' kernels from the Hub: off unless they are asked for, and then fetched before any work."""

from torch import nn
from transformers import PreTrainedModel

from ..errors import UserError


def choose(model: nn.Module, wanted: bool) -> None:
    """Switch them on or off. `from_pretrained` leaves them on, to be downloaded at the first step."""
    if not isinstance(model, PreTrainedModel):  # it may hold several, as a bi-encoder does
        for part in model.children():
            choose(part, wanted)
        return
    if not wanted and getattr(model, "kernel_config", None) is None:  # a config asks for them too
        model.use_kernels = False
        return
    was_training = model.training
    try:
        model.set_use_kernels(True)
        for is_training in (not was_training, was_training):  # each mode has kernels of its own
            model.train(is_training)
    except Exception as error:  # each HTTP library has errors of its own
        raise UserError(
            f"--use_kernels: cannot get the kernels: {error}\nLeave the flag out, or run once where the Hub "
            "can be reached."
        ) from None
