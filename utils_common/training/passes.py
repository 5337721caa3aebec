"""One batch's way into the model: onto the device, flat or padded, and through a CUDA graph or past it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import IntEnum

import torch
from torch import Tensor

from .. import anatomy, devices, memory, private
from ..batching import flat
from ..batching.batches import GRAPH_WIDTHS
from ..batching.maker import Batch
from ..collate import Inputs, to_device
from ..console import log
from ..storage import weights
from . import probes


def _tokens_to_share(inputs: Inputs) -> Tensor | None:
    """Equal tokens have equal states only in equal columns, and with no further input that differs."""
    mask = inputs["attention_mask"]
    pads_only_right = (mask[..., 1:] <= mask[..., :-1]).all()
    is_plain = pads_only_right and inputs.keys().isdisjoint(("position_ids", "token_type_ids"))
    return inputs.get("input_ids") if is_plain else None


class Layout(IntEnum):
    """How a batch's tokens go through the layers. Each builds on the last, and a probe must allow it."""

    PADDED = 0
    FLAT = 1  # real tokens only
    SHARED = 2  # and a common prefix once
    GROUPED = 3  # and that saves memory too, so rows that begin alike are put into larger passes


class Passes:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_compiled = self.records_graphs = False
        self.layout = Layout.PADDED
        self.traits, self.couples_rows = probes.Traits(), False  # what probes say of the model and the loss
        self.least_saving = 1  # the places that a flat pass must leave out to pay for itself
        self.shared = 0  # the tokens that the latest pass took from other rows
        self._recorded: dict[bool, set[torch.Size]] = {True: set(), False: set()}  # in training, and outside
        self._moved: list[tuple[Tensor, int | None, Tensor]] = []  # each with its version and its original
        self._planned: tuple[Tensor, flat.Plan] | None = None  # for the pass with this mask

    def choose(self, model: torch.nn.Module, may_be_flat: bool, rows_are_independent: bool) -> None:
        """Take the leanest layout that the loss claims to allow, and that the model's probes pass."""
        takes_any_rows = replace(self.traits, longest_short_row=None) == probes.Traits()
        self.layout = Layout.PADDED
        # Each size of a flat pass would be a further graph.
        if may_be_flat and takes_any_rows and not self.records_graphs and probes.try_flat_passes(model):
            may_share = rows_are_independent and not self.is_compiled
            self.layout = Layout.SHARED if may_share and probes.shares_prefixes(model) else Layout.FLAT
        if not devices.is_cpu(self.device):
            if self.is_flat:
                self.least_saving = flat.least_saving_on_a_gpu(weights.core(model))
            elif anatomy.has_grouped_queries(model):
                probes.try_attention(model)

    def check(self, trial: probes.LossTrial, batch_size: int, claims_plain_mean: bool) -> None:
        """Settle the layout by what the loss does on a few rows of the data."""
        if self.is_flat and not trial.takes_flat_passes():
            self.layout = Layout.PADDED
            log.info("Passes: padded after all, as this loss comes out differently on flat ones")
        # Logits would take their memory for shared tokens too.
        if self.shares_prefixes and self.shared and not trial.makes_logits:
            self.layout = Layout.GROUPED
        if trial.is_training and claims_plain_mean and self.traits.takes_batches:
            self.couples_rows = trial.couples_rows(batch_size)
        if self.couples_rows:
            self.layout = min(self.layout, Layout.FLAT)

    @property
    def is_flat(self) -> bool:
        return self.layout >= Layout.FLAT

    @property
    def shares_prefixes(self) -> bool:
        return self.layout >= Layout.SHARED

    def __str__(self) -> str:
        if not self.is_flat:
            return "padded" if self.traits.takes_padding else "unpadded, as this model needs"
        once = " and with shared prefixes once" if self.shares_prefixes else ""
        if self.least_saving > 1:
            return f"flat{once} where that saves {self.least_saving:,} tokens, and otherwise padded"
        return f"flat, on real tokens only{once}"

    @contextmanager
    def running(self, batch: Batch, is_training: bool) -> Iterator[Inputs]:
        """Yield the batch on the device. From here on, CUDA graphs may overwrite the last pass's outputs."""
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        is_eager = self.records_graphs and not self._gets_a_graph(batch, self._recorded[is_training])
        shape = " x ".join(map(str, getattr(batch.inputs.get("input_ids"), "shape", [len(batch.numbers)])))
        advice = memory.FOR_TRAINING if is_training else memory.FOR_EVALUATION
        explaining = memory.explained(f"on a batch of {shape} tokens", advice)
        # A collator that repeats its rows, as for R-Drop, wants other noise on each copy.
        may_share = not is_training or len(batch.inputs.get("input_ids", ())) == len(batch.numbers)
        with explaining, torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
            yield self.move(batch.inputs, self.least_saving if self.is_flat else None, may_share)

    @staticmethod
    def _gets_a_graph(batch: Batch, recorded: set[torch.Size]) -> bool:
        """Each shape costs a recording and its memory, so only the usual ones get one."""
        tensors = [batch.inputs.get("input_ids"), *batch.inputs.values()]
        shape = next(value.shape for value in tensors if isinstance(value, Tensor))
        if batch.is_usual and len(recorded) < GRAPH_WIDTHS:
            recorded.add(shape)
        return batch.is_usual and shape in recorded

    def move(self, inputs: Inputs, least_saving: int | None, may_share: bool = True) -> Inputs:
        """Put a batch on the device, and plan a flat pass if that leaves out so many places."""
        moved, mask = to_device(inputs, self.device), inputs.get("attention_mask")
        tensors = {name: value for name, value in moved.items() if isinstance(value, Tensor)}
        self._moved = [(value, private.version(value), inputs[name]) for name, value in tensors.items()]
        self._planned, self.shared = None, 0
        if least_saving is not None and mask is not None:
            ids = _tokens_to_share(inputs) if may_share and self.shares_prefixes else None
            if plan := flat.plan_for(mask, ids, least_saving):
                self._planned = moved["attention_mask"], self._guarded(plan, ids, mask).to(self.device)
        return moved

    def _guarded(self, plan: flat.Plan, ids: Tensor | None, mask: Tensor) -> flat.Plan:
        """Tie a plan that shares tokens to the very inputs that it was made from, and count it when used."""
        if not (shared := int(mask.count_nonzero()) - len(plan.real)):
            return plan

        def accept(tensors: list[Tensor]) -> bool:
            is_same = all(id(self._original(tensor)) in (id(ids), id(mask)) for tensor in tensors)
            self.shared = shared if is_same else 0
            return is_same

        return plan._replace(accepts=accept)

    def _original(self, tensor: Tensor) -> Tensor | None:
        """The column on the host that a tensor is an unchanged copy of."""
        for moved, version, original in self._moved:
            if moved is tensor and version is not None and private.version(tensor) == version:
                return original
        return None

    def on_host(self, tensor: Tensor) -> Tensor:
        """A tensor's values on the CPU. For a column that is as it was collated, that takes no wait."""
        return tensor.cpu() if (original := self._original(tensor)) is None else original

    def copy_of(self, inputs: Inputs) -> Inputs:
        """A batch that may be changed in place. The mask is not copied, as it stands for the flat plan."""
        copies = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor) and name != "attention_mask":
                copies[name] = value.clone()
                self._moved.append((copies[name], private.version(copies[name]), self.on_host(value)))
        return copies

    def flat_keywords(self, inputs: Inputs) -> dict[str, flat.Plan]:
        """What makes the model's pass a flat one, unless the batch has been given another mask."""
        if self._planned is None or inputs.get("attention_mask") is not self._planned[0]:
            return {}
        return {flat.KEYWORD: self._planned[1]}
