"""Greedy generation, in batches that are shared over the ranks and do not depend on their number."""

import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from .. import anatomy, console, memory
from ..arguments import TrainingArguments
from ..batching import batches
from ..distributed import ranks
from ..distributed.signals import StopRequest
from ..storage import weights
from . import decoding
from .evaluation import until_stopped

CACHE_TOKENS = 8192  # of a batch's prompts and answers. An 8B Llama keeps 1 GiB for them.


def decode_answer(tokenizer: Any, ids: list[int], stops: Collection[int]) -> tuple[str, bool]:
    """The text before the first stop token, and whether there is one. Special tokens may be the answer."""
    length = next((place for place, token in enumerate(ids) if token in stops), len(ids))
    silent = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    return tokenizer.decode([token for token in ids[:length] if token not in silent]), length < len(ids)


@dataclass
class Generator:
    args: TrainingArguments
    tokenizer: Any
    most: int  # new tokens
    ends: list[str]  # the texts that end an answer
    ways: decoding.Ways
    is_sharded: bool

    @torch.no_grad()
    def run(self, model: Any, prompts: list[list[int]], stop: StopRequest | None) -> list[tuple[str, bool]]:
        """Generate each prompt's text, and say whether a limit cut it off."""
        progress = console.Progress(self.args, "Generating", "prompts", len(prompts))
        mine: dict[int, tuple[str, bool]] = {}
        positions = anatomy.position_limit(weights.core(model).config) or math.inf
        plan = self._plan(weights.core(model), list(map(len, prompts)), positions)
        for numbers, _ in until_stopped(batches.deal(plan, ranks.rank(), ranks.world_size()), stop):
            with memory.explained(f"while generating for {len(numbers)} prompts", memory.FOR_EVALUATION):
                texts = self._generate(model, [prompts[number] for number in numbers], positions)
            mine.update(zip(numbers, texts, strict=True))
            progress.advance(len(numbers) * ranks.world_size())
        everyones = {number: text for share in ranks.gather(mine) for number, text in share.items()}
        progress.close()
        return [everyones[number] for number in range(len(prompts))]

    def _plan(self, model: Any, lengths: list[int], positions: float) -> list[list[int]]:
        """Batches of the longest prompts first. Unless their size is set, they fill a budget of tokens."""
        pads, order, plan = all(ranks.gather(self.ways.pads)), batches.longest_first(lengths), []
        # A row that may reach the model's last position has a limit of its own, and so goes alone.
        longest = min(positions, anatomy.widest_padded_batch(model.config))
        # Without that argument, a model makes logits for each token of the prompts.
        grows = (
            self.args.eval_batches_grow and "logits_to_keep" in inspect.signature(model.forward).parameters
        )
        start = 0
        while start < len(order):
            width = lengths[order[start]] + self.most
            size = max(self.args.eval_batch_size, CACHE_TOKENS // width if grows else 1)
            plan.append(order[start : start + (size if pads and width <= longest else 1)])
            start += len(plan[-1])
        return plan

    def _generate(self, model: Any, prompts: list[list[int]], positions: float) -> list[tuple[str, bool]]:
        tokenizer, width = self.tokenizer, max(map(len, prompts))
        stops = anatomy.stop_tokens(weights.core(model))
        reach = 2 + max((len(end.encode()) for end in self.ends), default=0)  # a token has a byte at least

        def has_ended(new: torch.Tensor) -> bool:
            """transformers' own `stop_strings` would also find one that begins in the prompt."""
            last = new[-reach:].tolist()
            tail = decode_answer(tokenizer, last, ())[0] if self.ends else ""
            return last[-1] in stops or any(end in tail for end in self.ends)

        most, texts = int(min(self.most, positions - width)), []
        options = {"pad_token_id": next(iter(stops), 0), "synced_gpus": self.is_sharded}
        rows = decoding.generate(model, prompts, self.args.device, self.ways, has_ended, most, **options)
        for row in rows[:, width:].tolist():
            text, has_stopped = decode_answer(tokenizer, row, stops)
            end = min((text.index(end) for end in self.ends if end in text), default=None)
            texts.append((text[:end], not has_stopped and end is None))
        return texts
