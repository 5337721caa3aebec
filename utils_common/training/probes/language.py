"""Whether a language model is causal, generates from padded prompts, and has a plain head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedModel

from ...anatomy import linear_part, replaced
from ...storage import weights
from . import trial
from .trial import LENGTH, PADDING, differ, made_up_row, output_of, probing, reads_tokens


@torch.no_grad()
def sees_the_future(model: nn.Module) -> bool:
    if not reads_tokens(inner := weights.core(model)):
        return False
    row, half = made_up_row(inner), LENGTH // 2
    other = torch.cat([row[:, :half], made_up_row(inner, seed=1)[:, half:]], dim=1)
    with probing(inner), trial.equal_rounding(inner) as tolerance:
        first, second = (output_of(inner, ids)[:, :half] for ids in (row, other))
    return differ(first, second, tolerance)


@torch.no_grad()
def generates_with_padding(model: nn.Module) -> bool:
    """Whether `generate` gives a row that is padded on the left its right positions and state."""
    inner = weights.core(model)
    row = made_up_row(inner)

    def logits(padding: int) -> Tensor:
        ids, mask = pad(row, (padding, 0), value=int(row[0, 0])), pad(torch.ones_like(row), (padding, 0))
        options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "num_beams": 1}
        options |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(inner.generate(ids, attention_mask=mask, **options).logits)

    with probing(inner), torch.compiler.set_stance("force_eager"), trial.least_rounding(inner) as tolerance:
        return not differ(logits(0), logits(PADDING), tolerance)


@torch.no_grad()
def has_plain_head(model: PreTrainedModel) -> bool:
    """Whether a linear head's output is the logits, and the loss is their cross-entropy.

    Some models scale or cap the logits, or add to the loss. Known logits, put in the place of the
    head's output, show whether this one does.
    """
    head = model.get_output_embeddings()
    if type(linear_part(head)) is not torch.nn.Linear or "forward" in vars(head):
        return False
    ids = torch.arange(4, device=head.weight.device).view(1, 4)
    known = torch.linspace(-100, 100, 4 * linear_part(head).out_features, device=ids.device)
    known = known.view(1, 4, -1).to(head.weight.dtype)
    if getattr(model, "loss_type", "") is None:  # as in GPT-2, where it means the default and a warning
        model.loss_type = "ForCausalLM"
    with probing(model), replaced(head, lambda hidden: known.clone()):
        output = model(input_ids=ids, labels=ids)
    same_logits = output.logits.shape == known.shape and torch.equal(output.logits.float(), known.float())
    expected = cross_entropy(known[0, :-1].float(), ids[0, 1:])
    same_loss = torch.isclose(output.loss.float(), expected, rtol=1e-6)
    return same_logits and bool(same_loss) and getattr(output, "aux_loss", None) is None
