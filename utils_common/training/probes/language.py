"""Whether a language model is causal, how it may generate, and whether it has a plain head."""

from itertools import chain, repeat

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from ...anatomy import linear_part, replaced
from ...storage import weights
from .. import decoding
from ..decoding import Ways
from . import trial
from .trial import LENGTH, PADDING, differ, failure_means_no, made_up_row, output_of, probing, reads_tokens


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
def ways_to_generate(model: nn.Module, least_saving: int | None) -> Ways:
    """The leanest ways in which a short prompt comes out as it does alone, beside a long one that ends."""
    inner = weights.core(model)
    if inner.generation_config.min_length or inner.generation_config.no_repeat_ngram_size:
        return Ways()  # these rules would count the padding among a row's tokens
    long = made_up_row(inner)[0].tolist()
    short = long[:2] + long[: LENGTH - PADDING - 2]

    def logits(prompts: list[list[int]], ways: Ways) -> Tensor:
        endings = chain([True] * (len(prompts) - 1), repeat(False))
        options = {"min_new_tokens": 2, "max_new_tokens": 2, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        output = decoding.generate(
            weights.unwrap(model), prompts, inner.device, ways, lambda _: next(endings), **options
        )
        return torch.stack(output.logits)[:, -1]

    choices = [Ways(pads=True)]
    if not trial.adapter_counts_places(model):
        choices.insert(0, lean := Ways(pads=True, drops_rows=True))
        choices[:0] = [] if least_saving is None else [lean._replace(least_saving=1)]
    with probing(inner), torch.compiler.set_stance("force_eager"), trial.least_rounding(inner) as tolerance:
        alone = logits([short], Ways())
        for ways in choices:
            with failure_means_no():
                if not differ(alone, logits([long, short], ways), tolerance):
                    return ways._replace(least_saving=least_saving) if ways.least_saving else ways
    return Ways()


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
