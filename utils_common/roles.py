"""Declaring a flag. All that the rest of the code must know of it is said there, once."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from .errors import UserError


class Role(NamedTuple):
    decides: bool | str = True  # which model a run ends with; or the name of the flag under which it does
    per_node: bool = False  # it may differ between the nodes of a job
    secret: bool = False  # it is never written to a file
    saved: bool = False  # with the model, and the default when that is scored
    measures: bool = False  # scores under two values of it are of different things, and are not compared
    least: int | None = None  # its lowest value

    def decides_in(self, settings: Mapping[str, object]) -> bool:
        return bool(settings.get(self.decides) if isinstance(self.decides, str) else self.decides)


# Evaluation decides the model only where a metric picks the best one, stops the run or sets the rate.
BY_METRIC = "metric_for_best_model"

# transformers declares its own flags. Those that are not here leave the model alone.
INHERITED = {
    Role(): "max_steps seed data_seed train_sampling_strategy dataloader_drop_last lr_scheduler_type "
    "lr_scheduler_kwargs warmup_steps max_grad_norm optim optim_args optim_target_modules weight_decay "
    "adam_beta1 adam_beta2 adam_epsilon label_smoothing_factor neftune_noise_alpha load_best_model_at_end "
    "metric_for_best_model greater_is_better learning_rate num_train_epochs",
    Role(BY_METRIC): "eval_strategy eval_steps eval_delay",
    Role(False, least=1): "per_device_train_batch_size gradient_accumulation_steps",
    Role(False, per_node=True): "output_dir",
    Role(False, per_node=True, secret=True): "hub_token local_rank",
}
# Of flags that are not ours, these say where things are, or how a node does its own share.
PER_NODE = re.compile(
    r"(^|_)(token|dir|file|path|name|rank|workers|cache)$|^(hub|dataloader_(?!drop)|log_|trackio_)"
    r"|^(resume_from_checkpoint|disable_tqdm|project|fsdp_config)$"
)


class _Help(str):
    """A help text that carries the flag's role, as HfArgumentParser takes no metadata but argparse's."""

    role: Role


def flag(default: object, help: str, **options: Any) -> Any:
    """Declare a flag as a dataclass field. `options` are the fields of its `Role`, and argparse's."""
    text = _Help(help)
    text.role = Role(**{name: options.pop(name) for name in Role._fields if name in options})
    return dataclasses.field(default=default, repr=not text.role.secret, metadata={"help": text, **options})


setting = functools.partial(flag, decides=False)  # a flag that may change when a run is resumed
location = functools.partial(setting, per_node=True)  # what it points to is known by its content


def roles_in(*groups: Any) -> dict[str, Role]:
    """The role of each flag of these dataclasses. A plain field of a user's own decides the model."""
    theirs = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    listed = {name: role for role, names in INHERITED.items() for name in names.split()}
    return {
        field.name: getattr(field.metadata.get("help"), "role", None)
        or listed.get(field.name, Role(field.name not in theirs, per_node=bool(PER_NODE.search(field.name))))
        for group in groups
        for field in dataclasses.fields(group)
    }


def check_ranges(group: object) -> None:
    for name, role in roles_in(group).items():
        if role.least is not None and (value := getattr(group, name)) is not None and value < role.least:
            raise UserError(f"--{name} must be at least {role.least}.")
