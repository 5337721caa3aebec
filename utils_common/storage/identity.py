"""What must be equal for two launches to be the same run."""

import dataclasses
import json
from collections.abc import Iterable, Set
from typing import TypeVar

import torch
from transformers import PreTrainedConfig

from ..arguments import TrainingArguments
from ..console import first_few
from ..data import rows
from ..data.rows import Rows
from ..distributed import ranks
from ..user_code import modules_behind
from . import files, weights

T = TypeVar("T")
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
    *("eval_strategy", "eval_steps", "eval_delay"),
}
# The user may go on in spite of these, because they may differ in ways that leave the model alone.
WAIVABLE = {"starting weights", "model settings", "code"}
# These decide the model only where a metric picks the best one, stops the run or sets the rate.
EVALUATION = {
    *("validation data", "validation_split_name", "max_eval_samples"),
    *("eval_strategy", "eval_steps", "eval_delay"),
    *("max_answer_length", "null_score_diff_threshold"),
    *("eval_stride", "predict_with_generate", "max_new_tokens"),
}
# Where both sides know the model by its content, it may have moved.
MODEL_NAMES = {"model_name_or_path", "model_revision", "config_name", "tokenizer_name"}
LORA = {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"}
UNSETTLED_CONFIG = {"transformers_version", "use_cache", "architectures", "dtype"}  # saving sets some


def describe_run(
    args: TrainingArguments,
    model: torch.nn.Module,
    weights_digest: str,
    data: dict[str, Rows],
    code: Iterable[object],
) -> Identity:
    """`code` holds the classes and functions that training calls. All ranks get rank 0's answer."""
    ours = {field.name for field in dataclasses.fields(TrainingArguments)}
    added = {field.name for field in dataclasses.fields(args) if "token" not in field.name.split("_")} - ours
    identity = {name: getattr(args, name) for name in sorted(DECISIVE | added)} | args.provenance.task
    identity["model"] = rows.digest(
        [(name, tuple(weight.shape), weight.requires_grad) for name, weight in model.named_parameters()]
    )
    for split, dataset in data.items():
        # A file's digest is exact. The fingerprint also covers preprocessing, and data from elsewhere.
        identity[f"{split} data"] = rows.digest([args.provenance.data.get(split), rows.fingerprint(dataset)])
    identity["starting weights"] = weights_digest
    identity["model settings"] = model_settings(model)
    modules = modules_behind(["__main__", *(getattr(part, "__module__", "builtins") for part in code)])
    identity["code"] = {
        "the script" if name == "__main__" else name: rows.digest(tree) for name, tree in modules.items()
    }
    return ranks.gather(json.loads(files.to_json(identity)))[0]


def model_settings(model: torch.nn.Module) -> dict[str, object]:
    config = getattr(weights.core(model), "config", None)
    settings = config.to_dict() if isinstance(config, PreTrainedConfig) else {}
    plain = int | float | str | None
    return {
        name: value if isinstance(value, plain) else rows.digest(_without_paths(value))
        for name, value in _without_paths(settings).items()
        if name not in UNSETTLED_CONFIG
    }


def _without_paths(settings: T) -> T:
    if not isinstance(settings, dict):
        return settings
    return type(settings)(
        {name: _without_paths(part) for name, part in settings.items() if "name_or_path" not in str(name)}
    )


def differences(old: Identity, new: Identity, ignore: Set[str] = frozenset()) -> str:
    """What only one side knows comes from another release, and does not count."""
    for without_effect, names in (
        (not new.get("metric_for_best_model"), EVALUATION),
        ("starting weights" in old, MODEL_NAMES),
        (not new.get("use_peft"), LORA),
        (new["max_steps"] != -1, {"num_train_epochs"}),
    ):
        if without_effect:
            ignore = ignore | names
    found = (_difference(name, old[name], new[name]) for name in new if name in old and name not in ignore)
    return "; ".join(filter(None, found))


def _difference(name: str, old: object, new: object) -> str:
    verb = "differ" if name.endswith("s") else "differs"
    if name in WAIVABLE and isinstance(old, dict) and isinstance(new, dict):
        parts = [part for part in new if part in old and old[part] != new[part]]
        return f"the {name} {verb} in {first_few(parts, 4)}" if parts else ""
    if old == new:
        return ""
    return f"the {name} {verb}" if name == "model" or " " in name else f"{name} was {old}, now {new}"
