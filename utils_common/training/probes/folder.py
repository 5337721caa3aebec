"""Whether a saved folder, loaded by the lines of its own card, answers as a model in memory does."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ... import quantization
from ...collate import Inputs
from ...reporting import snippets
from ...storage import weights
from .trial import least_rounding, outside_layers, probing, visiting, without_own_autocast

# The error's root mean square, over the outputs' spread. A mixture's experts may tip on a token by rounding.
TOLERANCE, ROUGH_TOLERANCE = 1e-3, 1e-1


@torch.no_grad()
def answer(model: nn.Module, inputs: Inputs) -> Tensor:
    """All of a model's logits for a batch, with no dropout and the least rounding."""
    eager = torch.compiler.set_stance("force_eager")
    with eager, probing(model), without_own_autocast(model), least_rounding(weights.core(model)):
        torch.manual_seed(0)
        output = model(**inputs)
    named = [part for name, part in output.items() if name.endswith("logits") and isinstance(part, Tensor)]
    return torch.cat([part.flatten() for part in named or output[:1]]).float().nan_to_num(0, 0, 0).cpu()


def gap_of(folder: Path, like: nn.Module, tokenizer: Any, inputs: Inputs, expected: Tensor) -> float | str:
    """By how much the folder's outputs differ, or else what is wrong with it.

    `like` is the model in memory, or for merged/ its core.
    """
    try:
        with probing(nn.Module()):  # it keeps the warnings down, and the random numbers as they were
            device, dtype = inputs["input_ids"].device, weights.core(like).dtype
            with visiting(model := _load(folder, like, device), device, dtype):
                found = answer(model, inputs)
            is_ours = isinstance(tokenizer, transformers.PreTrainedTokenizerBase)
            if is_ours and not _reads_alike(folder, tokenizer, inputs):
                return "its tokenizer gives other tokens"
    except Exception as error:  # a model may fail in any way
        return f"it fails with {type(error).__name__}: {error}"
    if found.shape != expected.shape:
        return "its outputs have another shape"
    spread = expected.std() if len(expected) > 64 else expected.abs().max()
    return float((found - expected).square().mean().sqrt() / spread.clamp(min=1e-6))


def _load(folder: Path, like: nn.Module, device: torch.device) -> nn.Module:
    """Run the card's lines, but in the files' own type, so that the weights are mapped and not copied."""
    inner = weights.core(like)
    base = vars(inner).get(
        weights.BASE_FOLDER, inner.name_or_path
    )  # where this run has it, whatever its cache
    names: dict[str, Any] = snippets.names_for(like) | {
        "name": str(folder),
        "base": str(base),
        "device": device,
    }
    is_quantized = getattr(inner, "is_quantized", False)  # then it is copied anyway, and rounds by its type
    first, adapting = snippets.loading_lines(
        like, dtype=str(inner.dtype).removeprefix("torch.") if is_quantized else "auto"
    )
    exec("\n".join(first), names)
    quantization.keep_layout(names["model"])
    for part in outside_layers(names["model"]) if adapting else ():  # an adapter's head must not be rounded
        for weight in (one for one in part.parameters(recurse=False) if one.is_floating_point()):
            weight.data = weight.data.to(torch.promote_types(weight.dtype, inner.dtype))
    exec("\n".join(adapting), names)
    return names["model"]


def _reads_alike(folder: Path, tokenizer: Any, inputs: Inputs) -> bool:
    own = type(tokenizer).__module__.startswith("transformers.")
    saved = (transformers.AutoTokenizer if own else type(tokenizer)).from_pretrained(folder)
    text = tokenizer.decode(inputs["input_ids"].flatten().tolist()) + " ".join(tokenizer.added_tokens_encoder)
    return saved.encode(text, verbose=False) == tokenizer.encode(text, verbose=False)
