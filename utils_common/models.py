"""Loading a config, a tokenizer and a model, with or without a LoRA adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import find_adapter_config_file

from .arguments import TrainingArguments
from .console import first_few, log
from .errors import UserError
from .flags import ModelArguments
from .storage import files
from .storage.weights import ADAPTER_TASK_CONFIG

# With our three heads, these use every weight in every step.
USE_ALL_WEIGHTS = {"bert", "distilbert", "roberta", "gpt2", "llama"}
PEFT_TASKS = {
    "SequenceClassification": "SEQ_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "CausalLM": "CAUSAL_LM",
}


@contextmanager
def _loading(name: str | None) -> Iterator[None]:
    if name is None:
        raise UserError("Give --model_name_or_path.")
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {error}") from None


def _hub_options(model_args: ModelArguments, name: str | None) -> dict:
    """--model_revision belongs to the model's own repository, and to no other."""
    revision = model_args.model_revision if name == model_args.model_name_or_path else "main"
    return {"cache_dir": model_args.cache_dir, "token": model_args.token, "revision": revision}


def _adapter_base(model_args: ModelArguments) -> str | None:
    """If --model_name_or_path is an adapter, the model that it adapts."""
    name = model_args.model_name_or_path
    path = name and find_adapter_config_file(name, **_hub_options(model_args, name))
    return files.read_json(Path(path))["base_model_name_or_path"] if path else None


def _load(auto_class: Any, name: str | None, model_args: ModelArguments, **options: object) -> Any:
    with _loading(name):
        options |= _hub_options(model_args, name)
        return auto_class.from_pretrained(name, trust_remote_code=model_args.trust_remote_code, **options)


def load_config(model_args: ModelArguments) -> PreTrainedConfig:
    name = model_args.config_name or model_args.model_name_or_path
    with _loading(name):
        base = None if model_args.config_name else _adapter_base(model_args)
    if base:  # the adapter's own config has its labels
        saved = Path(str(name), ADAPTER_TASK_CONFIG)
        name = str(saved) if saved.exists() else base
    return _load(transformers.AutoConfig, name, model_args)


def load_tokenizer(model_args: ModelArguments) -> Tokenizer:
    name = model_args.tokenizer_name or model_args.model_name_or_path
    tokenizer = _load(transformers.AutoTokenizer, name, model_args, use_fast=model_args.use_fast_tokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what a folder with no vocabulary loads as
        raise UserError(f"{name} has no tokenizer files. Give --tokenizer_name.")
    return tokenizer


def padding_id(config: PreTrainedConfig, tokenizer: Tokenizer) -> int:
    """The id to pad with. A decoder with no padding token pads with its end-of-text token."""
    for option in (tokenizer.pad_token_id, tokenizer.eos_token_id, getattr(config, "pad_token_id", None)):
        if option is not None:
            return option
    raise UserError("The tokenizer has no padding token and no end-of-text token to pad with.")


def sequence_length(asked: int, config: PreTrainedConfig, tokenizer: Tokenizer) -> int:
    positions = getattr(config, "max_position_embeddings", None) or -1
    limit = min(tokenizer.model_max_length, positions if positions > 0 else asked)
    if asked > limit:
        log.warning(f"--max_seq_length is lowered from {asked} to {limit}, the most that this model takes.")
    return min(asked, limit)


def load_model(
    auto_class: Any,
    config: PreTrainedConfig,
    model_args: ModelArguments,
    args: TrainingArguments,
    **options: object,
) -> PreTrainedModel:
    """Load the weights, in float32 unless `options` has a dtype. With no model name, make new ones."""
    transformers.set_seed(args.seed)  # a new head must be the same on every rank
    options = {"dtype": "float32", **options}
    if args.ddp_find_unused_parameters is None and config.model_type in USE_ALL_WEIGHTS:
        args.ddp_find_unused_parameters = False  # the search costs time, and warns on every rank
    base = _adapter_base(model_args)
    if model_args.model_name_or_path is None:
        if model_args.use_peft:
            raise UserError("--use_peft needs a pretrained model. Give --model_name_or_path.")
        dtype = None if options["dtype"] == "auto" else options["dtype"]
        return auto_class.from_config(config, dtype=dtype, trust_remote_code=model_args.trust_remote_code)

    name = base or model_args.model_name_or_path
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report takes a screen; ours takes a line
    try:
        options |= {"config": config, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = _load(auto_class, name, model_args, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    resized = [key for key, *_ in report["mismatched_keys"]]
    if resized and not base and not getattr(model_args, "ignore_mismatched_sizes", False):
        hint = (
            " Add --ignore_mismatched_sizes to start it anew."
            if hasattr(model_args, "ignore_mismatched_sizes")
            else ""
        )
        raise UserError(f"{name}: the saved {resized[0]} has another size than this run needs.{hint}")
    new_weights = sorted([*report["missing_keys"], *resized])
    if new_weights and not base:
        line = (
            f"{len(new_weights)} tensors are not in {name} and start at random: {first_few(new_weights, 4)}"
        )
        (log.info if args.do_train else log.warning)(line)
    if base or model_args.use_peft:
        return _with_adapter(model, model_args, args, new_weights, is_saved=bool(base))
    return model


def _with_adapter(
    model: PreTrainedModel,
    model_args: ModelArguments,
    args: TrainingArguments,
    new_weights: list[str],
    is_saved: bool,
) -> Any:
    try:
        import peft
    except ImportError:
        raise UserError("LoRA needs the peft package: pip install peft") from None
    name = str(model_args.model_name_or_path)
    if is_saved:
        return peft.PeftModel.from_pretrained(
            model, name, is_trainable=args.do_train, **_hub_options(model_args, name)
        )
    if Path(name).is_dir():
        model.name_or_path = str(Path(name).resolve())  # the adapter must find it from any folder
    # The head, and any other layer that starts at random, is trained in full and saved with the adapter.
    head = [
        key
        for key, part in model.named_children()
        if part is not model.base_model and list(part.parameters())
    ]
    whole = {key.rpartition(".")[0] for key in new_weights if key.partition(".")[0] not in head}
    whole |= set() if model.can_generate() else set(head)
    targets = [
        word for words in model_args.lora_target_modules or ["all-linear"] for word in words.split(",")
    ]
    config = peft.LoraConfig(
        task_type=next((task for suffix, task in PEFT_TASKS.items() if suffix in type(model).__name__), None),
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=any(isinstance(part, transformers.pytorch_utils.Conv1D) for part in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--lora_target_modules: {error}") from None
