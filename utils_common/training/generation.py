"""Greedy generation, in batches that are shared over the ranks and do not depend on their number."""

import math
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
        # A row that may reach the model's last position has a limit of its own, and so goes alone.
        alone = sum(not pads or len(prompt) + self.most > positions for prompt in prompts)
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
            length = next((place for place, token in enumerate(row) if token in stops), len(row))
            text = tokenizer.decode(row[:length], skip_special_tokens=True)
            text, ended, _ = text.partition(spelt_out) if spelt_out else (text, "", "")
            texts.append((text, length == len(row) and not ended))
        return texts
