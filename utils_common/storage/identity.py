"""What must be equal for two launches to be the same run."""

import dataclasses
import json

import torch

from ..arguments import TrainingArguments
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks
from . import files

Identity = dict[str, object]

RUN_LENGTH = {"max_steps", "num_train_epochs"}

# The arguments that decide which model a run ends with. The rest may change between restarts.
DECISIVE = RUN_LENGTH | {
    *("seed", "data_seed", "global_batch_size", "train_sampling_strategy", "dataloader_drop_last"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("optim", "optim_args", "optim_target_modules", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "mixed_precision"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "early_stopping_patience"),
}


def describe_run(
    args: TrainingArguments, model: torch.nn.Module, train_dataset: Rows, eval_dataset: Rows
) -> Identity:
    ours = {field.name for field in dataclasses.fields(TrainingArguments)}
    added = {field.name for field in dataclasses.fields(args) if "token" not in field.name.split("_")} - ours
    identity = {name: getattr(args, name) for name in sorted(DECISIVE | added)} | args.provenance.task
    identity["model"] = rows.digest(
        [(name, tuple(weight.shape), weight.requires_grad) for name, weight in model.named_parameters()]
    )
    for split, dataset in (("train", train_dataset), ("validation", eval_dataset)):
        # A file's digest is exact. The fingerprint also covers preprocessing, and data from elsewhere.
        identity[f"{split} data"] = rows.digest([args.provenance.data.get(split), rows.fingerprint(dataset)])
    identities = ranks.gather(json.loads(files.to_json(identity)))
    ranks.require_same([identity["train data"] for identity in identities], "training data")
    return identities[0]


def differences(old: Identity, new: Identity, ignore: set[str] | None = None) -> str:
    """Settings that only one side knows come from another release, and do not count."""
    names = [name for name in new if name in old and old[name] != new[name] and name not in (ignore or ())]
    return "; ".join(
        f"the {name} differs"
        if name == "model" or " " in name
        else f"{name} was {old[name]}, now {new[name]}"
        for name in names
    )
