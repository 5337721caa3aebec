"""Which kernels a model runs: the Hub's only if they are asked for, and faster equals of two slow layers."""

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from ..dropout import SparseDropout
from ..errors import UserError


def choose(model: nn.Module, wanted: bool) -> None:
    """Switch the Hub's kernels on or off. `from_pretrained` leaves them to be fetched at the first step."""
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


def use_faster_equals(model: nn.Module) -> None:
    """Swap GPT-2's GELU, which takes eight kernels, for torch's one, and an adapter's dropout for ours."""
    for path, holder in list(model.named_modules()):
        for name, part in holder.named_children():
            if type(part) is NewGELUActivation:
                setattr(holder, name, nn.GELU(approximate="tanh"))
            elif type(part) is nn.Dropout and path.endswith("lora_dropout"):
                setattr(holder, name, SparseDropout(part.p).train(part.training))
