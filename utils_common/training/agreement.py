"""Before any work, the ranks compare their settings, their weights and their data."""

from torch import nn
from transformers.integrations.fsdp import is_fsdp_enabled

from ..arguments import TrainingArguments, require_same_settings
from ..batching.streams import reseed
from ..data import rows
from ..distributed import ranks
from ..roles import roles_in
from ..storage import identity, weights


def on_settings(args: TrainingArguments) -> None:
    roles = roles_in(TrainingArguments)
    require_same_settings({name: getattr(args, name) for name in roles}, roles)


def on_model(model: nn.Module) -> str:
    """Compare the config and the weights. Returns the weights' digest."""
    advice = "Give every node the same model, and call set_seed before you make one with new weights."
    ranks.require_agreement(identity.model_settings(model), "model settings", advice)
    sums = weights.checksums(model)
    if is_fsdp_enabled():  # FSDP's lean loading leaves the weights empty on all ranks but a node's first
        sums = ranks.from_first_on_node(sums)
    ranks.require_agreement(sums, "weights", advice, show_values=False)
    return rows.digest(sums)


def on_data(dataset: rows.Rows, what: str, args: TrainingArguments) -> None:
    """Compare a data set's rows. A stream is compared as it is read."""
    if ranks.world_size() > 1:
        reseed(args.seed)  # for data sets that draw their rows
        ranks.require_same(ranks.gather(rows.content_digest(dataset)), what)


def on_sources(data: dict[str, rows.Rows], args: TrainingArguments) -> None:
    """Compare a training's data sets, and the files that they came from."""
    on_data(data["train"], "training data", args)
    on_data(data["validation"], "evaluation data", args)
    digests = ranks.gather(args.provenance.data)
    for split in sorted(set(digests[0]).intersection(*digests)):  # a node that is offline knows no commit
        ranks.require_same([digest[split] for digest in digests], f"{split} data")
