"""One batch's way into the model: onto the device, flat or padded, and through a CUDA graph or past it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from .. import anatomy, devices, memory, private
from ..batching import flat
from ..batching.batches import GRAPH_WIDTHS
from ..batching.loaders import Batch
from ..collate import Inputs, to_device
from ..storage import weights
from . import probes


class Passes:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_compiled = self.records_graphs = self.is_flat = False
        self.traits, self.couples_rows = probes.Traits(), False  # what probes say of the model and the loss
        self.least_padding = 1  # the tokens that a flat pass must leave out to pay for itself
        self._recorded: dict[bool, set[torch.Size]] = {True: set(), False: set()}  # in training, and outside
        self._moved: list[tuple[Tensor, int | None, Tensor]] = []  # each with its version and its original
        self._planned: tuple[Tensor, flat.Plan] | None = None  # for the pass with this mask

    def choose(self, model: torch.nn.Module, may_be_flat: bool) -> None:
        """Take flat passes where the loss allows them and the model's probe passes."""
        # Each size of a flat pass would be a further graph.
        may_be_flat &= (
            replace(self.traits, longest_short_row=None) == probes.Traits() and not self.records_graphs
        )
        self.is_flat = may_be_flat and probes.try_flat_passes(model)
        if not devices.is_cpu(self.device):
            if self.is_flat:
                self.least_padding = flat.least_padding_on_a_gpu(weights.core(model))
            elif anatomy.has_grouped_queries(model):
                probes.try_attention(model)

    def __str__(self) -> str:
        if not self.is_flat:
            return "padded" if self.traits.takes_padding else "unpadded, as this model needs"
        if self.least_padding > 1:
            return f"flat where that saves {self.least_padding:,} tokens of padding, and otherwise padded"
        return "flat, on real tokens only"

    @contextmanager
    def running(self, batch: Batch, is_training: bool) -> Iterator[Inputs]:
        """Yield the batch on the device. From here on, CUDA graphs may overwrite the last pass's outputs."""
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        is_eager = self.records_graphs and not self._gets_a_graph(batch, self._recorded[is_training])
        shape = " x ".join(map(str, getattr(batch.inputs.get("input_ids"), "shape", [len(batch.numbers)])))
        advice = memory.FOR_TRAINING if is_training else memory.FOR_EVALUATION
        explaining = memory.explained(f"on a batch of {shape} tokens", advice)
        with explaining, torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
            yield self.move(batch.inputs, self.least_padding if self.is_flat else None)

    @staticmethod
    def _gets_a_graph(batch: Batch, recorded: set[torch.Size]) -> bool:
        """Each shape costs a recording and its memory, so only the usual ones get one."""
        tensors = [batch.inputs.get("input_ids"), *batch.inputs.values()]
        shape = next(value.shape for value in tensors if isinstance(value, Tensor))
        if batch.is_usual and len(recorded) < GRAPH_WIDTHS:
            recorded.add(shape)
        return batch.is_usual and shape in recorded

    def move(self, inputs: Inputs, least_padding: int | None) -> Inputs:
        """Put a batch on the device, and plan a flat pass if it has that much padding."""
        moved, mask = to_device(inputs, self.device), inputs.get("attention_mask")
        tensors = {name: value for name, value in moved.items() if isinstance(value, Tensor)}
        self._moved = [(value, private.version(value), inputs[name]) for name, value in tensors.items()]
        self._planned = None
        if least_padding is not None and mask is not None and (plan := flat.plan_for(mask, least_padding)):
            self._planned = moved["attention_mask"], flat.Plan(**to_device(plan._asdict(), self.device))
        return moved

    def on_host(self, tensor: Tensor) -> Tensor:
        """A tensor's values on the CPU. For a column that is as it was collated, that takes no wait."""
        for moved, version, original in self._moved:
            if moved is tensor and version is not None and private.version(tensor) == version:
                return original
        return tensor.cpu()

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
