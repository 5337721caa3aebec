"""The tensors of a checkpoint that a model leaves out. Another task's head may go, and nothing else."""

import copy
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from .display import first_few
from .errors import UserError

LEFT_OVER = re.compile(
    r"(position_ids|inv_freq|masked_bias|attn\.bias|attention\.bias)$"
)  # once saved, never learnt


def refuse_foreign(names: set[str], config: PreTrainedConfig, source: str) -> None:
    """Refuse tensors that no transformers class of this model type has, such as a user's own head."""
    foreign = {name for name in names if not LEFT_OVER.search(name)}
    for model in _task_models(config):
        prefix = f"{model.base_model_prefix}."
        known = {name.removeprefix(prefix) for name in model.state_dict()}
        if not (foreign := {name for name in foreign if name.removeprefix(prefix) not in known}):
            return
    raise UserError(
        f"{source} has {len(foreign)} tensors that this model would drop: {first_few(sorted(foreign), 6)}. "
        "Load it with the class that saved it or, to go on without them, add --drop_unused_weights."
    )


def _task_models(config: PreTrainedConfig) -> Iterator[PreTrainedModel]:
    """Each model of the config's type, without weights. The one that the config names comes first."""
    home: Any = transformers.MODEL_MAPPING.get(type(config), None)
    home = home[0] if isinstance(home, tuple) else home
    kinds = vars(sys.modules[home.__module__]) if home else {}
    for name in dict.fromkeys([*(config.architectures or ()), *kinds]):
        kind = kinds.get(name)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and "PreTrained" not in name:
            with suppress(Exception):  # it may want another config
                with torch.device("meta"):
                    model = kind(copy.deepcopy(config))
                yield model
