"""What must be equal for two launches to be the same run."""

import json
from collections.abc import Iterable, Set
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig

from ..arguments import TrainingArguments
from ..data import rows
from ..display import first_few
from ..distributed import ranks
from ..roles import roles_in
from ..user_code import modules_behind
from . import files, weights

T = TypeVar("T")
Identity = dict[str, Any]

RUN_LENGTH = {"max_steps", "num_train_epochs"}
# The user may go on in spite of these, because they may differ in ways that leave the model alone.
WAIVABLE = {"starting weights", "model settings", "code"}
SUCCEEDS = "succeeds"  # the digests of the released scripts whose unfinished runs this script takes over
UNSETTLED_CONFIG = {"transformers_version", "use_cache", "architectures", "dtype"}  # saving sets some


def describe_run(
    args: TrainingArguments, model: torch.nn.Module, weights_digest: str, data: dict, code: Iterable[object]
) -> Identity:
    """`code` holds the classes and functions that training calls. All ranks get rank 0's answer."""
    roles, ours = roles_in(args), roles_in(TrainingArguments)
    # A field that a user has added may hold a token.
    names = [name for name in sorted(roles) if name in ours or "token" not in name.split("_")]
    identity = {name: getattr(args, name) for name in names if roles[name].decides_in(vars(args))}
    identity |= {"global_batch_size": args.global_batch_size, "mixed_precision": args.mixed_precision}
    identity |= args.provenance.task
    shapes = [(name, tuple(weight.shape), weight.requires_grad) for name, weight in model.named_parameters()]
    identity["model"] = rows.digest(shapes)
    for split in data if args.metric_for_best_model else ["train"]:
        # A file's digest is exact. The fingerprint also covers preprocessing, and data from elsewhere.
        digests = [args.provenance.data.get(split), rows.fingerprint(data[split])]
        identity[f"{split} data"] = rows.digest(digests)
    identity["starting weights"] = weights_digest
    identity["model settings"] = model_settings(model)
    modules = modules_behind(["__main__", *(getattr(part, "__module__", "builtins") for part in code)])
    identity["code"] = {one.replace("__main__", "the script"): rows.digest(modules[one]) for one in modules}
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
    kept = {name: _without_paths(part) for name, part in settings.items() if "name_or_path" not in str(name)}
    return type(settings)(kept)


def differences(old: Identity, new: Identity, ignore: Set[str] = frozenset()) -> str:
    """Describe how two runs differ. What only one side knows is without effect, or from another release."""
    ignore = {*ignore, SUCCEEDS}
    has_half_base = new.get("mixed_precision", "no") != "no" and weights.BASE_DIGEST in new.get(
        "model settings", ()
    )
    is_half = has_half_base or new.get("dtype", "float32") != "float32"
    if is_half and "pure_bf16" not in old:  # before 0.3.0, such a run had the same weights in other types
        ignore.add("starting weights")
    elif "starting weights" in old:  # then the model is known by its content, and may have moved
        ignore.add("model_name_or_path")
    if new["max_steps"] != -1:
        ignore.add("num_train_epochs")
    if old.get("code", {}).get("the script") in new.get(SUCCEEDS, ()):
        ignore.add("code")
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
