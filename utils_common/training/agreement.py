"""Before any work, the ranks compare their settings, their weights and their data."""

import dataclasses
from typing import TYPE_CHECKING

from transformers.integrations.fsdp import is_fsdp_enabled

from ..arguments import TrainingArguments, require_same_settings
from ..batching.streams import reseed
from ..data import rows
from ..distributed import ranks
from ..storage import identity, weights

if TYPE_CHECKING:
    from .trainer import Trainer


def on_run(trainer: "Trainer") -> identity.Identity:
    """All that training depends on. Returns what makes it this run and no other."""
    args = trainer.args
    trainer.output.model_digest = None  # the weights may have changed since an evaluation
    weights_digest = on_model(trainer)
    on_data(trainer.train_dataset, "training data", args)
    on_data(trainer.eval_dataset, "evaluation data", args)
    digests = ranks.gather(args.provenance.data)
    for split in sorted(set(digests[0]).intersection(*digests)):  # a node that is offline knows no commit
        ranks.require_same([digest[split] for digest in digests], f"{split} data")
    reseed(args.seed)
    data = {"train": trainer.train_dataset, "validation": trainer.eval_dataset}
    code = [type(trainer), type(trainer.model), trainer.compute_loss_func, trainer.data_collator]
    return identity.describe_run(args, trainer.model, weights_digest, data, code)


def on_model(trainer: "Trainer") -> str:
    """The settings and, once, the weights. Returns the weights' digest."""
    names = [field.name for field in dataclasses.fields(TrainingArguments)]
    require_same_settings({name: getattr(trainer.args, name) for name in names})
    if trainer.output.model_digest is None:
        advice = "Give every node the same model, and call set_seed before you make one with new weights."
        ranks.require_agreement(identity.model_settings(trainer.model), "model settings", advice)
        trainer.preparation.traits = ranks.gather(trainer.preparation.traits)[0]
        trainer.preparation.check_flat_loss()
        trainer.passes.is_flat = all(ranks.gather(trainer.passes.is_flat))
        sums = weights.checksums(trainer.model)
        if is_fsdp_enabled():  # FSDP's lean loading leaves the weights empty on all ranks but a node's first
            sums = ranks.from_first_on_node(sums)
        ranks.require_agreement(sums, "weights", advice, show_values=False)
        trainer.output.model_digest = rows.digest(sums)
    return trainer.output.model_digest


def on_data(dataset: rows.Rows, what: str, args: TrainingArguments) -> None:
    """A stream is compared as it is read."""
    if ranks.world_size() > 1:
        reseed(args.seed)  # for data sets that draw their rows
        ranks.require_same(ranks.gather(rows.content_digest(dataset)), what)
