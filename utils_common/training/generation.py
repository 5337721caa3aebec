"""Greedy generation, in batches that are shared over the ranks and do not depend on their number."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from transformers import StoppingCriteriaList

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
    ends: list[str]  # the texts that end an answer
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
        tokenizer, width = self.tokenizer, max(map(len, prompts))
        stops = anatomy.stop_tokens(weights.core(model))
        reach = 2 + max((len(end.encode()) for end in self.ends), default=0)  # a token has a byte at least

        def has_ended(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            """transformers' own `stop_strings` would also find one that begins in the prompt."""
            tails = (decode_answer(tokenizer, row, ())[0] for row in ids[:, width:][:, -reach:].tolist())
            return torch.tensor([any(end in tail for end in self.ends) for tail in tails], device=ids.device)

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
            stopping_criteria=StoppingCriteriaList([has_ended] if self.ends else []),  # type: ignore[list-item]
        )
        texts = []
        for row in rows[:, width:].tolist():
            text, has_stopped = decode_answer(tokenizer, row, stops)
            end = min((text.index(end) for end in self.ends if end in text), default=None)
            texts.append((text[:end], not has_stopped and end is None))
        return texts
