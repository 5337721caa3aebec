"""Greedy generation, in batches that are shared over the ranks and do not depend on their number."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import anatomy, console
from ..batching import batches
from ..distributed import ranks
from ..storage import weights
from . import agreement, probes

if TYPE_CHECKING:
    from .trainer import Trainer


class Generator:
    """Make it before the model is sharded or trained."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.args = trainer, trainer.args
        with trainer.preparation.as_in_the_run():
            self.takes_padding = probes.generates_with_padding(trainer.model)
        self.positions = anatomy.position_limit(weights.core(trainer.model).config) or math.inf

    @torch.no_grad()
    def run(self, prompts: list[list[int]], most: int, end: str | None = None) -> list[tuple[str, bool]]:
        """Each prompt's text, and whether a limit cut it off. `end` stops it, if that is several tokens."""
        trainer, mine = self.trainer, dict[int, tuple[str, bool]]()
        progress = console.Progress(self.args, "Generating", "prompts", len(prompts))
        # A compiler would make a graph for each length of the cache.
        with ranks.watched(), torch.compiler.set_stance("force_eager"):
            if not trainer.is_in_train:
                agreement.on_model(trainer)
            agreement.on_data(prompts, "prompts", self.args)
            plan = self._plan(prompts, most, pads=all(ranks.gather(self.takes_padding)))
            # A LoRA model's `generate` passes by the outer `forward`, which has accelerate's autocast.
            with trainer.preparation.for_evaluation() as model, trainer.accelerator.autocast():
                dealt = batches.deal(plan, ranks.rank(), ranks.world_size())
                for numbers, _ in trainer.evaluation.until_stopped(dealt):
                    texts = self._generate(model, [prompts[number] for number in numbers], most, end)
                    mine |= dict(zip(numbers, texts, strict=True))
                    progress.advance(len(numbers) * ranks.world_size())
            everyones = {number: text for share in ranks.gather(mine) for number, text in share.items()}
        progress.close()
        return [everyones[number] for number in range(len(prompts))]

    def _plan(self, prompts: list[list[int]], most: int, pads: bool) -> Iterator[list[int]]:
        order = batches.longest_first([len(prompt) for prompt in prompts])
        # A row that may reach the model's last position has a limit of its own, and so goes alone.
        alone = sum(not pads or len(prompt) + most > self.positions for prompt in prompts)
        yield from batches.chunks(order[:alone], 1)
        yield from batches.chunks(order[alone:], self.args.per_device_eval_batch_size)

    def _generate(
        self, model: Any, prompts: list[list[int]], most: int, end: str | None
    ) -> list[tuple[str, bool]]:
        tokenizer, width = self.trainer.processing_class, max(map(len, prompts))
        stops = anatomy.stop_tokens(weights.core(model))
        spelt_out = end if end and len(tokenizer.encode(end, add_special_tokens=False)) > 1 else None
        # A row is padded with its own first token, which a repetition penalty has counted anyway.
        ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        rows = model.generate(
            input_ids=torch.tensor(ids, device=self.args.device),
            attention_mask=torch.tensor(mask, device=self.args.device),
            max_new_tokens=min(most, self.positions - width),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=next(iter(stops), 0),
            synced_gpus=self.trainer.is_fsdp_enabled,
            **({"stop_strings": spelt_out, "tokenizer": tokenizer} if spelt_out else {}),
        )
        texts = []
        for row in rows[:, width:].tolist():
            length = next((place for place, token in enumerate(row) if token in stops), len(row))
            text = tokenizer.decode(row[:length], skip_special_tokens=True)
            text, ended, _ = text.partition(spelt_out) if spelt_out else (text, "", "")
            texts.append((text, length == len(row) and not ended))
        return texts
