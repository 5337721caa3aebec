"""Ask the model: a few made-up rows show what no list of model types would keep true."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .. import anatomy, private
from ..batching import flat
from ..storage import weights

LENGTH, PADDING = 11, 6  # odd and uneven, so that pooling by twos shows
FLAT_LENGTHS = (5, 70, 11)  # one is past the usual local window of an encoder
AGAINST_FLAT_PASSES = ("layerdrop", "is_encoder_decoder", "output_hidden_states", "output_router_logits")
# Of the largest output. Rounding stays well below, and a leak in a trained model is well above.
TOLERANCE, HALF_TOLERANCE = 1e-4, 5e-2


@dataclass(frozen=True)
class Traits:
    """Which rows can go through the model together and each come out as it would alone."""

    takes_batches: bool = True
    takes_padding: bool = True
    counted_token: int | None = None  # every row of a batch must hold it equally often

    def can_share(self, rows: list[Mapping]) -> bool:
        ids = [torch.as_tensor(row["input_ids"]) for row in rows]
        if not self.takes_padding:
            is_padded = any(0 in row.get("attention_mask", ()) for row in rows)
            if is_padded or len(set(map(len, ids))) > 1:
                return False
        if (
            self.counted_token is not None
            and len({int((row == self.counted_token).sum()) for row in ids}) > 1
        ):
            return False
        return self.takes_batches


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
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


def _reads_tokens(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and "input_ids" in inspect.signature(model.forward).parameters


def _end_token(model: PreTrainedModel) -> int | None:
    """An encoder-decoder classifier reads its answer there."""
    end = getattr(model.config, "eos_token_id", None)
    return end if model.config.is_encoder_decoder and isinstance(end, int) else None


def _row(model: PreTrainedModel, length: int = LENGTH, seed: int = 0) -> Tensor:
    config = model.config.get_text_config()
    size = getattr(config, "vocab_size", 100)
    special = [value for name, value in vars(config).items() if name.endswith(("token_id", "token_index"))]
    plain = torch.tensor(
        [token for token in range(size // 4, size // 4 + min(size // 2, 500)) if token not in special]
    )
    ids = plain[torch.randint(len(plain), (1, length), generator=torch.Generator().manual_seed(seed))]
    if (end := _end_token(model)) is not None:
        ids[0, -1] = end
    return ids.to(model.device)


def _output(model: nn.Module, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    # `forward` itself, so that nothing is compiled for these rows.
    output = model.forward(input_ids=ids, attention_mask=torch.ones_like(ids) if mask is None else mask)
    per_row = (part for part in output[:] if isinstance(part, Tensor) and part.ndim)  # not a router's loss
    return next(per_row)


def _differ(first: Tensor, second: Tensor, rounds_coarsely: bool) -> bool:
    tolerance = HALF_TOLERANCE if rounds_coarsely else TOLERANCE
    return bool((first.float() - second.float()).abs().max() > tolerance * first.abs().max())


def _is_half(model: PreTrainedModel) -> bool:
    return model.dtype.itemsize < 4


def _has_setting(model: PreTrainedModel, ending: str) -> bool:
    return any(value for name, value in vars(model.config.get_text_config()).items() if name.endswith(ending))


def _fails(model: nn.Module, ids: Tensor) -> bool:
    try:
        _output(model, ids)
    except Exception:  # a model may want further inputs, and says so in its own way
        return True
    return False


@torch.no_grad()
def find_traits(model: nn.Module, padding_side: str) -> Traits:
    if not _reads_tokens(inner := weights.core(model)):
        return Traits()
    with _probing(inner):
        if _fails(inner, row := _row(inner)):
            return Traits()
        if _fails(inner, row.repeat(2, 1)):
            return Traits(takes_batches=False, takes_padding=False)
        uneven, end = row.repeat(2, 1), _end_token(inner)
        uneven[0, 1] = row[0, -1]
        return Traits(
            takes_padding=not _sparse_parts(inner) and not _padding_matters(inner, row, padding_side),
            counted_token=end if end is not None and _fails(inner, uneven) else None,
        )


def _padding_matters(model: PreTrainedModel, row: Tensor, side: str) -> bool:
    margins = (PADDING, 0) if side == "left" else (0, PADDING)

    def changes(part: nn.Module, filler: int) -> bool:
        alone = _output(part, row)
        padded = _output(part, pad(row, margins, value=filler), pad(torch.ones_like(row), margins))
        if padded.shape != alone.shape:  # it has a value for each token
            padded = padded[:, margins[0] : margins[0] + alone.shape[1]]
        return _differ(alone, padded, _is_half(model))

    if changes(model, getattr(model.config.get_text_config(), "pad_token_id", None) or 0):
        return True
    # The backbone shows a leak that a new head's small weights, or a padding token of zeros, would hide.
    backbone = model.base_model
    return backbone is not model and not _fails(backbone, row) and changes(backbone, int(row[0, 0]))


@torch.no_grad()
def try_flat_passes(model: nn.Module) -> bool:
    """Install flat passes, and keep them only if each row comes out as it does alone."""
    inner = weights.core(model)
    if not _reads_tokens(inner) or private.attention_name(inner) not in ("sdpa", flat.NAME):
        return False
    layers = flat.layers_of(inner)
    if layers is None or any(_has_setting(inner, name) for name in AGAINST_FLAT_PASSES):
        return False
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):  # it lengthens rows
        return False
    if flat.is_installed(layers):  # by an earlier Trainer
        return True
    with _probing(inner), ExitStack() as on_doubt, suppress(Exception):  # a model may fail in any way
        lengths = [min(length, anatomy.position_limit(inner.config) or length) for length in FLAT_LENGTHS]
        rows = [_row(inner, length, seed) for seed, length in enumerate(lengths)]
        alone = [_output(inner.base_model, row)[0] for row in rows]
        on_doubt.callback(flat.install(inner, layers))
        together = _in_one_sequence(inner, layers, rows)
        # Half precision could hide a leak from that comparison, but not from one of equal shapes.
        beside_another = _in_one_sequence(inner, layers, [_row(inner, lengths[0], seed=len(rows)), *rows[1:]])
        is_coarse = _is_half(inner) and _has_setting(inner, "_experts")
        if not (
            any(_differ(*pair, _is_half(inner)) for pair in zip(alone, together, strict=True))
            or any(_differ(*pair, is_coarse) for pair in zip(together[1:], beside_another[1:], strict=True))
        ):
            on_doubt.pop_all()
            return True
    return False


def _in_one_sequence(model: PreTrainedModel, layers: nn.ModuleList, rows: list[Tensor]) -> list[Tensor]:
    ids = pad_sequence([row[0] for row in rows], batch_first=True)
    mask = pad_sequence([torch.ones_like(row[0]) for row in rows], batch_first=True)
    seen: list[int] = []
    with layers[-1].register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0]))):
        plan = {flat.KEYWORD: flat.plan_for(mask)}
        hidden = model.base_model(input_ids=ids, attention_mask=mask, **plan)[0]
    if seen != [1]:
        raise LookupError("the model does not hand the plan to its layers")
    return [line[: row.shape[1]] for line, row in zip(hidden, rows, strict=True)]


@torch.no_grad()
def loss_is_unchanged(model: nn.Module, loss: Callable[[bool], Tensor]) -> bool:
    """Whether `loss(is_flat)` is the same either way. An edited one may look inside the layers."""
    inner, losses = weights.core(model), []
    with _probing(model), torch.compiler.set_stance("force_eager"), suppress(Exception):
        for is_flat in (False, True):
            torch.manual_seed(0)
            losses.append(loss(is_flat))
        return not _differ(losses[0], losses[1], _is_half(inner))
    return False


def _sparse_parts(model: nn.Module) -> list[PreTrainedModel]:
    return [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        and hasattr(part, "set_attention_type")
        and part.config.attention_type == "block_sparse"
    ]


def keep_sparse_attention(model: nn.Module) -> None:
    """One short row switches BigBird to full attention for good. Let each pass choose by its own length."""

    def choose(part: Any, arguments: tuple, keywords: dict) -> None:
        tokens = arguments[0] if arguments else keywords.get("input_ids")
        # Sparse attention needs two global blocks, three sliding ones and twice the random ones.
        fewest = (5 + 2 * part.config.num_random_blocks) * part.config.block_size
        length = (keywords["inputs_embeds"] if tokens is None else tokens).shape[1]
        with torch.random.fork_rng(devices=[]):  # the switch makes layers, and must not move dropout's noise
            part.set_attention_type("block_sparse" if length > fewest else "original_full")

    for part in _sparse_parts(model):
        part.register_forward_pre_hook(choose, with_kwargs=True)


@torch.no_grad()
def sees_the_future(model: nn.Module) -> bool:
    if not _reads_tokens(inner := weights.core(model)):
        return False
    row, half = _row(inner), LENGTH // 2
    other = torch.cat([row[:, :half], _row(inner, seed=1)[:, half:]], dim=1)
    with _probing(inner):
        # Rows of one shape round alike, unless experts each get another share of their tokens.
        is_coarse = _is_half(inner) and _has_setting(inner, "_experts")
        return _differ(_output(inner, row)[:, :half], _output(inner, other)[:, :half], is_coarse)


@torch.no_grad()
def generates_with_padding(model: nn.Module) -> bool:
    """Whether `generate` gives a row that is padded on the left its right positions and state."""
    inner = weights.core(model)
    row = _row(inner)

    def logits(padding: int) -> Tensor:
        ids, mask = pad(row, (padding, 0), value=int(row[0, 0])), pad(torch.ones_like(row), (padding, 0))
        options = {
            "min_new_tokens": 2,
            "max_new_tokens": 2,
            "do_sample": False,
            "num_beams": 1,
            "pad_token_id": 0,
        }
        made = inner.generate(
            ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
        )
        return torch.stack(made.logits)

    with _probing(inner), torch.compiler.set_stance("force_eager"):
        return not _differ(logits(0), logits(PADDING), _is_half(inner))


def uses_every_weight(model: nn.Module) -> bool:
    """In every pass. Only transformers' own models are trusted not to choose their path by the data."""
    model, inner = weights.unwrap(model), weights.core(model)
    if not _reads_tokens(inner) or not type(inner).__module__.startswith("transformers."):
        return False
    may_skip = _has_setting(inner, "layerdrop") or _has_setting(inner, "_experts")
    if may_skip or not (model is inner or weights.is_peft(model)):
        return False
    with _probing(inner), torch.enable_grad():
        if _fails(inner, row := _row(inner)):
            return False
        nodes, seen = [_output(inner, row).grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return all(id(weight) in reached for weight in model.parameters() if weight.requires_grad)


@contextmanager
def replaced(head: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Swap the head's work for one call. It still runs inside the model, where DDP and FSDP expect it."""
    head.forward = forward
    try:
        yield
    finally:
        del head.forward


def linear_part(head: Any) -> Any:
    """Where LoRA trains some rows of the head, its wrapper has the whole `weight`, and this has the rest."""
    return head.original_module if hasattr(head, "token_adapter") else head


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
    known = (
        torch.linspace(-100, 100, 4 * linear_part(head).out_features, device=ids.device)
        .view(1, 4, -1)
        .to(head.weight.dtype)
    )
    if getattr(model, "loss_type", "") is None:  # as in GPT-2, where it means the default and a warning
        model.loss_type = "ForCausalLM"
    with _probing(model), replaced(head, lambda hidden: known.clone()):
        output = model(input_ids=ids, labels=ids)
    same_logits = output.logits.shape == known.shape and torch.equal(output.logits.float(), known.float())
    same_loss = torch.isclose(
        output.loss.float(), cross_entropy(known[0, :-1].float(), ids[0, 1:]), rtol=1e-6
    )
    return same_logits and bool(same_loss) and getattr(output, "aux_loss", None) is None
