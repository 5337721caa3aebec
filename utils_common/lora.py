"""Putting a new LoRA adapter on a model, or a saved one."""

from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from . import anatomy, precision
from .errors import UserError
from .flags import ModelArguments
from .storage.weights import BASE_DIGEST, BASE_FOLDER, digest_of_files, is_peft

# QA is left out, because peft's wrapper for it drops the token types.
PEFT_TASKS = {"SequenceClassification": "SEQ_CLS", "CausalLM": "CAUSAL_LM"}


def _peft() -> ModuleType:
    try:
        import peft
    except ImportError:
        raise UserError("LoRA needs the peft package: pip install peft") from None
    return peft


def load_adapter(model: PreTrainedModel, name: str, is_trainable: bool, hub_options: dict) -> Any:
    options = hub_options | {"torch_device": "cpu"}  # or every rank would read it onto the first GPU
    adapted = _peft().PeftModel.from_pretrained(model, name, is_trainable=is_trainable, **options)
    if _widen_adapter(adapted):  # its head was rounded to the base's type
        _peft().set_peft_model_state_dict(adapted, _peft().load_peft_weights(name, "cpu", **hub_options))
    return adapted


def _widen_adapter(model: Any) -> bool:
    """Make all that an adapter trains float32. Returns whether some of it was not."""
    return precision.widen(one for name, one in model.named_parameters() if precision.is_of_adapter(name))


def require_same_base(model: PreTrainedModel, folder: Path, is_new: bool) -> None:
    """Put a digest of the base's files into the config, which an adapter is saved with, or compare it."""
    known, digest = getattr(model.config, BASE_DIGEST, None), digest_of_files(folder)
    if not is_new and known not in (None, digest):
        raise UserError(
            f"The weights of {model.name_or_path} have changed since this adapter was trained on them. Put "
            "the former ones back, or name a copy of them as base_model_name_or_path in adapter_config.json."
        )
    setattr(model.config, BASE_DIGEST, digest)
    vars(model)[BASE_FOLDER] = folder


def refuse_ignored_flags(model: Any, model_args: ModelArguments, given: Collection[str]) -> None:
    """Refuse LoRA flags that differ from a saved adapter's, which keeps its own."""
    config, usual = model.active_peft_config, ModelArguments()
    for name in ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"):
        asked, own = getattr(model_args, name), getattr(config, {"lora_r": "r"}.get(name, name), None)
        if name == "lora_target_modules" and asked and asked != ["all-linear"]:
            asked, own = (
                sorted({one.rpartition(".")[2] for one in names})
                for names in (_named_targets(model_args), own or ())
            )
        if asked not in (own, ["all-linear"]) and (name in given or asked != getattr(usual, name)):
            raise UserError(
                f"--{name} {asked} would do nothing: this adapter has {own}. Leave the flag out, or start a "
                "new adapter from the base model."
            )


def _named_targets(model_args: ModelArguments) -> list[str]:
    return [word for words in model_args.lora_target_modules or () for word in words.split(",")]


def not_covered(model: Any, names: Collection[str]) -> list[str]:
    """Those of the base model's weights that its adapter has no copy of."""
    whole = model.active_peft_config.modules_to_save or ()
    return [name for name in names if not any(f".{part}." in f".{name}" for part in whole)]


def add_adapter(model: Any, model_args: ModelArguments, new_weights: list[str], new_tokens: set[int]) -> Any:
    if Path(name := str(model_args.model_name_or_path)).is_dir():
        model.name_or_path = str(Path(name).resolve())  # the adapter must find it from any folder
    # The head, and any other layer that starts at random, is trained in full and saved with the adapter.
    head = anatomy.head_names(model)
    whole = {key.rpartition(".")[0] for key in new_weights if key.partition(".")[0] not in head}
    whole |= set() if model.can_generate() else set(head)
    config = _peft().LoraConfig(
        task_type=next((task for suffix, task in PEFT_TASKS.items() if suffix in type(model).__name__), None),
        revision=None if model_args.model_revision == "main" else model_args.model_revision,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=_targets(model, model_args),
        modules_to_save=sorted(whole) or None,
        trainable_token_indices=_token_rows(model, new_tokens),
        fan_in_fan_out=any(isinstance(part, Conv1D) for part in model.modules()),
    )
    drawn: dict[tuple[torch.nn.Module, str], torch.Tensor] = {}  # peft then rounds them to the base's type

    def note(part: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
        drawn.setdefault((part, name), weight.data)

    try:
        with register_module_parameter_registration_hook(note):
            adapted = _peft().get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"--lora_target_modules: {error}") from None
    for path, part in adapted.named_modules():
        for name, weight in part.named_parameters(recurse=False) if "lora_" in path else ():
            weight.data = drawn.get((part, name), weight.data).to(weight.device)
    _widen_adapter(adapted)
    return adapted


def _targets(model: PreTrainedModel, model_args: ModelArguments) -> str | list[str]:
    if (named := _named_targets(model_args)) and named != ["all-linear"]:
        return named
    bypassed = anatomy.bypassed_layers(model)
    # peft would also adapt a mixture's stacked experts, and then fail on the dropout.
    has_experts = any("expert" in name and weight.ndim == 3 for name, weight in model.named_parameters())
    if not bypassed and not has_experts:
        return "all-linear"
    head = anatomy.head_names(model)
    linear = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)]
    return [name for name in linear if name not in bypassed and name.partition(".")[0] not in head]


def _token_rows(model: PreTrainedModel, tokens: Collection[int]) -> dict[str, list[int]] | None:
    """The rows of the embedding, and of a head that is not tied to it, that are trained too."""
    if not tokens:
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return {anatomy.name_of(layer, model): sorted(tokens) for layer in layers}


def require_mergeable(model: torch.nn.Module, tokenizer: object) -> None:
    if not is_peft(model):
        raise UserError("--merge_adapter needs a LoRA model: add --use_peft, or give an adapter's folder.")
    has_token_types = "token_type_ids" in getattr(tokenizer, "model_input_names", ())
    if model.active_peft_config.task_type == "QUESTION_ANS" and has_token_types:
        raise UserError(
            "This adapter was trained without token types, which a merged model would get. Train it anew."
        )
