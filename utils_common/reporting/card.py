"""The model card. It names the data and the base model, but holds no row and no local path."""

import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path

import torch
import yaml

from .. import lengths
from ..arguments import TrainingArguments
from ..data import sources
from ..display import show
from ..storage import weights
from . import snippets
from .board import as_text
from .hub import is_local

LABELS_SHOWN = 100
COUNTS = "_samples|_tokens|_total"
SETTINGS = (
    *("learning_rate", "global_batch_size", "num_train_epochs", "max_steps", "optim", "lr_scheduler_type"),
    *("warmup_steps", "weight_decay", "max_grad_norm", "label_smoothing_factor", "mixed_precision", "seed"),
)


def write(
    args: TrainingArguments,
    model: torch.nn.Module,
    tokenizer: object,
    scores: dict,
    shown: dict,
    hub_id: str | None,
    given: Mapping,
) -> str:
    """`given` holds the arguments of `create_model_card`, and `shown` the scores with their intervals."""
    inner, flags = weights.core(model), args.provenance.settings
    name = given.get("model_name") or (hub_id or args.output_path.resolve().name).rpartition("/")[2]
    source = given.get("finetuned_from") or getattr(inner, "name_or_path", None)
    base = source if source and not is_local(source) else None
    task = next(iter(_listed(given.get("tasks"))), None) or snippets.task_of(inner)
    data_id, data_name = _data(flags, given, "train")
    length = lengths.of(tokenizer).get("max_seq_length") or lengths.of(tokenizer).get("block_size")

    header = {
        "library_name": "peft" if weights.is_peft(weights.unwrap(model)) else "transformers",
        "pipeline_tag": task,
        "language": given.get("language"),
        "license": given.get("license"),
        "base_model": base,
        "datasets": _listed(given.get("dataset_tags") or data_id),
        "tags": ["everyrank", *_listed(given.get("tags")), *_listed(getattr(inner, "model_tags", None))],
        "model-index": [{"name": name, "results": _index(scores, task, flags, given)}],
    }
    facts = {
        "base model": base
        or (f"{Path(source).name} (a local model)" if source else "none: trained from scratch"),
        "data": data_name,
        "length": length and f"{length} tokens",
        "labels": _labels(inner) if task == "text-classification" else None,
    }
    settings = {key: getattr(args, key) for key in SETTINGS}
    settings.pop("max_steps" if args.max_steps < 0 else "num_train_epochs")
    settings |= {key: flags[key] for key in flags if flags.get("use_peft") and key.startswith("lora_")}
    snippet = snippets.usage(model, task, hub_id, length, flags)
    served = snippets.predictor_usage(args.provenance.columns, hub_id)
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False)}---",
        f"# {as_text(name)}",
        _table("fact", facts),
        "## Scores\n\n" + (_table("metric", shown) if scores else "It has not been evaluated."),
        f"## Use\n\n```python\n{snippet}\n```" if snippet else "",
        f"With the training script, it reads rows as the run did:\n\n```python\n{served}\n```"
        if served
        else "",
        f"## Training\n\n{_table('setting', settings)}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _table(what: str, table: Mapping[str, object]) -> str:
    shown = {key: show(getattr(value, "value", value)) for key, value in table.items() if value is not None}
    lines = [f"| {_cell(key)} | {_cell(value)} |" for key, value in shown.items()]
    return "\n".join([f"| {what} | value |", "|---|---|", *lines])


def _cell(text: str) -> str:
    """Plain words stay readable in the source. Anything that Markdown could act on is escaped."""
    return text if re.fullmatch(r"([^\W_]|(?<=\w)_(?=\w)|[ .,/()=+%-]|: )*", text) else as_text(text)


def _data(flags: Mapping, given: Mapping, split: str) -> tuple[str | None, str]:
    """A split's id on the Hub, if it has one, and its name."""
    task, dataset = flags.get("task_name"), flags.get("dataset_name")
    config = task or flags.get("dataset_config_name")
    if named := _listed(given.get("dataset")):
        return None, ", ".join(named)
    if paths := _listed(flags.get(f"{split}_file")):
        return None, ", ".join(Path(path).name for path in paths)
    if split == "validation" and flags.get("train_file") and not (dataset or task):
        return None, f"a held-out part of {_data(flags, given, 'train')[1]}"
    if (dataset := sources.hub_name(dataset or ("glue" if task else ""))) and not is_local(dataset):
        return dataset, f"{dataset} ({config})" if config else dataset
    return None, Path(dataset).name or "not named"


def _labels(model: torch.nn.Module) -> str:
    names = list(getattr(getattr(model, "config", None), "id2label", {}).values())
    more = f" and {len(names) - LABELS_SHOWN:,} more" if len(names) > LABELS_SHOWN else ""
    return ", ".join(map(str, names[:LABELS_SHOWN])) + more


def _index(scores: dict, task: str | None, flags: Mapping, given: Mapping) -> list[dict]:
    results = []
    for phase, split in (("eval_", "validation"), ("predict_", "test")):
        data_id, data_name = _data(flags, given, split)
        if limit := flags.get(f"max_{phase}samples"):
            data_name += f", the first {limit:,} rows"
        ours = {key: scores[key] for key in scores if key.startswith(phase) and not re.search(COUNTS, key)}
        finite = {key: one for key, one in ours.items() if isinstance(one, Real) and math.isfinite(one)}
        metrics = [{"type": key.removeprefix(phase), "value": float(value)} for key, value in finite.items()]
        if metrics:
            split_name = flags.get(f"{split}_split_name") or split
            dataset = {"type": data_id or "custom", "name": data_name, "split": split_name}
            results.append({"task": {"type": task or "other"}, "dataset": dataset, "metrics": metrics})
    return results
