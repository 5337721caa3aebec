"""One call of `generate` with no needless work: none on padding, finished rows or copies of the cache.

`generate` keeps its whole batch, so its rules for lengths and repeats hold. Only the model sees less.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, DynamicLayer, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..anatomy import replaced
from ..batching import flat
from ..storage import weights

DROP_SHARE = 1 / 8  # of the rows must have finished, because dropping them copies the cache
SPARE_TOKENS = 64  # the room that a full cache gets
# Whatever the model's own generation config says.
GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
GREEDY |= {"use_cache": True, "return_dict_in_generate": False}
GREEDY |= dict.fromkeys(("penalty_alpha", "dola_layers", "force_words_ids", "constraints"))  # other searches
GREEDY |= {"stop_strings": None}  # those are for `has_ended`


class Ways(NamedTuple):
    """How a model may generate. A probe finds out."""

    pads: bool = False
    drops_rows: bool = False  # and lengthens the cache in place
    least_saving: int | None = None  # for which the prompts take a flat pass


def generate(
    model: Any,
    prompts: list[list[int]],
    device: torch.device,
    ways: Ways,
    has_ended: Callable[[Tensor], bool],
    max_new_tokens: int,
    **options: Any,
) -> Any:
    """Generate greedily. `has_ended` is asked of each row's new tokens. Returns what `generate` does."""
    inner, width = weights.core(model), max(map(len, prompts))
    # A row is padded with its own first token, which a repetition penalty has counted anyway.
    ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    rows = _Rows(len(prompts), width, max_new_tokens, has_ended)
    with ExitStack() as hooks:
        if ways.least_saving and (plan := flat.plan_for(mask, ids, ways.least_saving)):
            hooks.enter_context(_flat_prompts(inner, plan.to(device)))
        if ways.drops_rows:
            hooks.enter_context(inner.register_forward_pre_hook(rows.narrow, with_kwargs=True))
            hooks.enter_context(inner.register_forward_hook(rows.widen))
        return model.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device),
            stopping_criteria=StoppingCriteriaList([rows.which_ended]),  # type: ignore[list-item]
            max_new_tokens=max_new_tokens,
            **GREEDY | options,
        )


def _cache_in(keywords: dict) -> Cache | None:
    return next((value for value in keywords.values() if isinstance(value, Cache)), None)


def _flat_prompts(model: nn.Module, plan: flat.Plan) -> ExitStack:
    """Make the next pass a flat one, whose keys and values reach the cache as rows."""
    undo = ExitStack()

    def begin(model: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
        are_whole = keywords["input_ids"].shape == plan.rows.shape  # the prompts may come in chunks
        if not are_whole or (cache := _cache_in(keywords)) is None:
            return arguments, keywords
        update = cache.update

        def update_rows(keys: Tensor, values: Tensor, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
            return update(plan.padded_heads(keys), plan.padded_heads(values), *others, **named)

        undo.enter_context(replaced(cache, update_rows, "update"))
        return arguments, keywords | {flat.KEYWORD: plan}

    undo.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
    undo.enter_context(model.register_forward_hook(lambda *_: undo.close()))
    return undo


class _RoomyLayer(DynamicLayer):
    """One layer's cache, with room for further tokens. A `DynamicLayer` is copied whole for each."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most  # of the tokens that a row will have here
        self.rooms: list[Tensor] = []  # for the keys and for the values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if self.rooms and end <= self.rooms[0].shape[2]:
            self.rooms[0][:, :, start:end], self.rooms[1][:, :, start:end] = key_states, value_states
        else:
            spare = max(0, min(SPARE_TOKENS, self.most - end))
            self.rooms = [pad(one, (0, 0, 0, spare)) for one in super().update(key_states, value_states)]
        return self._hold(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.rooms:  # a layer that uses another's cache has none
            self.rooms = [room[indices] for room in self.rooms]
            self._hold(self.get_seq_length())

    def _hold(self, tokens: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (room[:, :, :tokens] for room in self.rooms)
        return self.keys, self.values


def _give_room(cache: Cache, most: int) -> None:
    if not cache.offloading:  # which moves the keys and would leave their room behind
        cache.layers = [_RoomyLayer(most) if type(one) is DynamicLayer else one for one in cache.layers]


class _Rows:
    """Which rows of a batch have ended, and which the model and its cache still hold."""

    def __init__(self, count: int, width: int, new_tokens: int, has_ended: Callable[[Tensor], bool]) -> None:
        self.width, self.new_tokens, self.has_ended = width, new_tokens, has_ended
        self.ended, self.held = [False] * count, list(range(count))
        self.cache: Cache | None = None  # that of the first pass
        self.is_narrowed = False  # whether the present pass is

    def which_ended(self, ids: Tensor, *_: object, **__: object) -> Tensor:
        rows = zip(self.ended, ids[:, self.width :].cpu(), strict=True)
        self.ended = [ended or self.has_ended(row) for ended, row in rows]
        return torch.tensor(self.ended, device=ids.device)

    def narrow(self, model: nn.Module, arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
        cache, self.is_narrowed = _cache_in(keywords), False
        if self.cache is None and cache is not None:
            self.cache = cache
            _give_room(cache, self.width + self.new_tokens - 1)  # the last is never fed back
        if cache is None or cache is not self.cache:  # a logits processor's own pass, as for guidance
            return arguments, keywords
        going = [place for place, row in enumerate(self.held) if not self.ended[row]]
        if 0 < len(going) <= (1 - DROP_SHARE) * len(self.held):  # under FSDP, a rank that is done goes on
            cache.batch_select_indices(torch.tensor(going, device=keywords["input_ids"].device))
            self.held = [self.held[place] for place in going]
        if len(self.held) == len(self.ended):
            return arguments, keywords
        self.is_narrowed = True
        per_row = {name: one for name, one in keywords.items() if isinstance(one, Tensor) and one.ndim > 1}
        return arguments, keywords | {name: one[self.held] for name, one in per_row.items()}

    def widen(self, model: nn.Module, arguments: tuple, output: CausalLMOutputWithPast) -> None:
        """A row that has ended gets another's logits, and `generate` ignores them."""
        if self.is_narrowed and output.logits is not None:
            places = {row: place for place, row in enumerate(self.held)}
            output.logits = output.logits[[places.get(row, 0) for row in range(len(self.ended))]]
