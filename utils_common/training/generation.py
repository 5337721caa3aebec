"""Greedy generation, in batches that are shared over the ranks and do not depend on their number."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from .. import anatomy, console
from ..arguments import TrainingArguments
from ..batching import batches
from ..distributed import ranks
from ..distributed.signals import StopRequest
from ..storage import weights
from .evaluation import until_stopped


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
    end: str | None  # the text that ends an answer
    takes_padding: bool
    is_sharded: bool

    @torch.no_grad()
    def run(self, model: Any, prompts: list[list[int]], stop: StopRequest | None) -> list[tuple[str, bool]]:
        """Generate each prompt's text, and say whether a limit cut it off."""
        progress = console.Progress(self.args, "Generating", "prompts", len(prompts))
        mine: dict[int, tuple[str, bool]] = {}
        order, pads = batches.longest_first(list(map(len, prompts))), all(ranks.gather(self.takes_padding))
        positions = anatomy.position_limit(weights.core(model).config) or math.inf
        # A row that may reach the model's last position has a limit of its own, and so goes alone. So does
        # one that would change the others' rotations.
        shared = min(positions, anatomy.rope_switch(weights.core(model).config) or math.inf)
        alone = sum(not pads or len(prompt) + self.most > shared for prompt in prompts)
        plan = [*batches.chunks(order[:alone], 1), *batches.chunks(order[alone:], self.args.eval_batch_size)]
        for numbers, _ in until_stopped(batches.deal(plan, ranks.rank(), ranks.world_size()), stop):
            texts = self._generate(model, [prompts[number] for number in numbers], positions)
            mine.update(zip(numbers, texts, strict=True))
            progress.advance(len(numbers) * ranks.world_size())
        everyones = {number: text for share in ranks.gather(mine) for number, text in share.items()}
        progress.close()
        return [everyones[number] for number in range(len(prompts))]

    def _generate(self, model: Any, prompts: list[list[int]], positions: float) -> list[tuple[str, bool]]:
        tokenizer, end, width = self.tokenizer, self.end, max(map(len, prompts))
        stops = anatomy.stop_tokens(weights.core(model))
        spelt_out = end if end and len(tokenizer.encode(end, add_special_tokens=False)) > 1 else None
        # A row is padded with its own first token, which a repetition penalty has counted anyway.
        ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        rows = model.generate(
            input_ids=torch.tensor(ids, device=self.args.device),
            attention_mask=torch.tensor(mask, device=self.args.device),
            max_new_tokens=min(self.most, positions - width),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=next(iter(stops), 0),
            synced_gpus=self.is_sharded,
            **({"stop_strings": spelt_out, "tokenizer": tokenizer} if spelt_out else {}),
        )
        texts = []
        for row in rows[:, width:].tolist():
            text, has_stopped = decode_answer(tokenizer, row, stops)
            text, ended, _ = text.partition(spelt_out) if spelt_out else (text, "", "")
            texts.append((text, not (has_stopped or ended)))
        return texts
