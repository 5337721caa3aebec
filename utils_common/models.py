"""Loading a config, a tokenizer and a model, with or without a LoRA adapter."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file

from . import (
    anatomy,
    devices,
    lengths,
    lora,
    memory,
    precision,
    pretrained,
    quantization,
    remembered,
)
from .arguments import TrainingArguments
from .console import log
from .display import first_few
from .errors import UserError
from .flags import ModelArguments
from .storage.weights import ADAPTER_TASK_CONFIG


def load_config(model_args: ModelArguments) -> PreTrainedConfig:
    name = model_args.config_name or model_args.model_name_or_path
    with pretrained.loading(name):
        base = None if model_args.config_name else pretrained.adapter_base(model_args)
    if base:  # the adapter's own config has its labels
        try:
            name = (
                cached_file(str(name), ADAPTER_TASK_CONFIG, **pretrained.hub_options(model_args, name))
                or base
            )
        except OSError:  # another program's adapter has none
            name = base
    return pretrained.load(transformers.AutoConfig, name, model_args)


def load_tokenizer(model_args: ModelArguments) -> Tokenizer:
    name = model_args.tokenizer_name or model_args.model_name_or_path
    tokenizer = pretrained.load(
        transformers.AutoTokenizer, name, model_args, use_fast=model_args.use_fast_tokenizer
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what a folder with no vocabulary loads as
        raise UserError(f"{name} has no tokenizer files. Give --tokenizer_name.")
    remembered.note_tokenizer(tokenizer, str(name), pretrained.hub_options(model_args, name))
    return tokenizer


def padding_id(config: PreTrainedConfig, tokenizer: Tokenizer) -> int:
    """The id to pad with. A decoder with no padding token pads with its end-of-text token."""
    for option in (tokenizer.pad_token_id, tokenizer.eos_token_id, getattr(config, "pad_token_id", None)):
        if option is not None:
            return option
    raise UserError("The tokenizer has no padding token and no end-of-text token to pad with.")


def sequence_length(asked: int, config: PreTrainedConfig, tokenizer: Tokenizer) -> int:
    limit = min(tokenizer.model_max_length, anatomy.position_limit(config) or asked)
    if asked > limit:
        log.warning(f"--max_seq_length is lowered from {asked} to {limit}, the most that this model takes.")
    lengths.note(tokenizer, max_seq_length=min(asked, limit))
    return min(asked, limit)


def load_model(
    auto_class: Any,
    config: PreTrainedConfig,
    model_args: ModelArguments,
    args: TrainingArguments | None,
    tokenizer: Tokenizer,
    unlearnt_tokens: Callable[[PreTrainedModel], list[int]] | None = None,
    **options: object,
) -> PreTrainedModel:
    """Load the weights, in the types that `precision` gives them. With no model name, make new ones.

    The embedding grows to hold every token of `tokenizer`.
    LoRA trains the rows of added tokens, and of those that `unlearnt_tokens` finds. With no `args`, the
    model is only served.
    """
    if args is not None:
        transformers.set_seed(args.seed)  # a new head must be the same on every rank
    will_train = args is not None and (args.do_train or not (args.do_eval or args.do_predict))
    name, base = model_args.model_name_or_path, pretrained.adapter_base(model_args)
    has_adapter = bool(base or model_args.use_peft)
    if model_args.load_in_4bit and will_train and not has_adapter:
        raise UserError("Weights in 4 bits cannot be trained. Add --use_peft to train an adapter on them.")
    options["dtype"] = precision.type_to_load(options.get("dtype", "float32"), args, has_adapter, will_train)
    if args is not None and will_train and not has_adapter:
        precision.remember_trained_type(args)
    if args is not None and devices.is_cpu(args.device) and (args.shards_model or model_args.load_in_4bit):
        memory.give_back_freed_blocks()  # these make and drop a copy of each layer in each pass
    if name is None:
        model, new_weights = _from_scratch(auto_class, config, model_args, options["dtype"])
    else:
        model, new_weights = _from_files(auto_class, config, base, model_args, args, options)
    if will_train and _is_for_other_labels(config, model_args):
        if base:
            raise UserError(f"{name} is an adapter for other labels. Start from its base model, {base}.")
        new_weights = sorted({*new_weights, *_renew_output_layer(model)})
    new_tokens = _fit_vocabulary(model, tokenizer, model_args)
    if new_tokens and not will_train and not base:
        log.warning(f"The last {len(new_tokens)} tokens are untrained, and will stand for an average one.")
    if new_tokens and will_train and base:
        _require_rows_in_adapter(new_tokens.stop, base, model_args)

    if has_adapter:
        lora.require_same_base(model, pretrained.folder_of(str(base or name), model_args), is_new=not base)
    if base:
        model = lora.load_adapter(model, str(name), will_train, pretrained.hub_options(model_args, name))
        lora.refuse_ignored_flags(model, model_args, args.provenance.given if args else ())
        new_weights = lora.not_covered(model, new_weights)
    elif model_args.use_peft:
        unlearnt = unlearnt_tokens(model) if unlearnt_tokens else ()
        model = lora.add_adapter(model, model_args, new_weights, {*new_tokens, *unlearnt})
    if new_weights:
        _report_random(new_weights, model_args, will_train, can_train=not base)
    return model


def _from_scratch(
    auto_class: Any, config: PreTrainedConfig, model_args: ModelArguments, dtype: Any
) -> tuple[PreTrainedModel, list[str]]:
    if model_args.use_peft:
        raise UserError("--use_peft needs a pretrained model. Give --model_name_or_path.")
    own = {"dtype": None if dtype == "auto" else dtype, "attn_implementation": model_args.attn_implementation}
    model = auto_class.from_config(config, trust_remote_code=model_args.trust_remote_code, **own)
    return model, [key for key, _ in model.named_parameters()]


def _from_files(
    auto_class: Any,
    config: PreTrainedConfig,
    base: str | None,
    model_args: ModelArguments,
    args: TrainingArguments | None,
    options: dict,
) -> tuple[PreTrainedModel, list[str]]:
    """Load a model, in 4 bits or left in its files for FSDP if need be. Also names its new weights."""
    dtype, device = options["dtype"], torch.device("cpu") if args is None else args.device
    will_shard = args is not None and args.shards_model
    if model_args.attn_implementation:
        options = {"attn_implementation": model_args.attn_implementation} | options
    if model_args.load_in_4bit:
        if args is not None and (will_shard or args.torch_compile):
            raise UserError("--load_in_4bit goes with neither --fsdp nor compilation. Drop one of them.")
        remote = {"trust_remote_code": model_args.trust_remote_code}
        options = quantization.loading_options(auto_class, config, dtype, device, **remote) | options
    if is_mapped := will_shard and dtype != "auto":
        options["dtype"], config.dtype = "auto", None  # the files' own type, whatever the config says
    model, new_weights = pretrained.load_weights(auto_class, config, base, model_args, options)
    quantization.keep_layout(model)
    if is_mapped:
        precision.postpone(model, dtype)
    if args is not None and (is_mapped or base or model_args.use_peft) and not args.pure_bf16:
        precision.draw_in_float32(model, new_weights, args.seed)
    return model, new_weights


def _is_for_other_labels(config: PreTrainedConfig, model_args: ModelArguments) -> bool:
    """A head for as many other labels has the right size, so transformers would keep it."""
    if not getattr(model_args, "ignore_mismatched_sizes", False):
        return False
    saved = load_config(model_args)
    has_head = any(name.endswith("Classification") for name in saved.architectures or ())
    return has_head and saved.id2label != config.id2label and {saved.num_labels, config.num_labels} != {1}


def _renew_output_layer(model: PreTrainedModel) -> list[str]:
    layer = anatomy.output_layer(model)
    torch.nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)
    return [key for key, _ in layer.named_parameters(anatomy.name_of(layer, model))]


def _fit_vocabulary(model: PreTrainedModel, tokenizer: Tokenizer, model_args: ModelArguments) -> range:
    """Give each token a row. Returns the ids of the tokens that the model did not come with."""
    rows = known = getattr(model.config.get_text_config(), "vocab_size", None)
    if rows is None:
        return range(0)
    if (size := len(tokenizer)) > rows:
        if vars(model).get(precision.PENDING) == torch.float32:  # or the new rows would be rounded
            layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            precision.widen(weight for layer in layers for weight in layer.parameters())
        model.resize_token_embeddings(size)
        log.info(f"The embedding grows from {rows:,} to {size:,} tokens.")
    if model_args.use_peft and model_args.tokenizer_name:  # added tokens may have taken spare rows
        with suppress(UserError):
            known = min(rows, len(load_tokenizer(replace(model_args, tokenizer_name=None))))
    return range(known or rows, size)


def _require_rows_in_adapter(tokens: int, base: str, model_args: ModelArguments) -> None:
    if tokens > load_config(model_args).get_text_config().vocab_size:
        raise UserError(
            f"{model_args.model_name_or_path} is an adapter with no rows for the added tokens. Start from "
            f"its base model, {base}."
        )


def _report_random(names: list[str], model_args: ModelArguments, will_train: bool, can_train: bool) -> None:
    source = model_args.model_name_or_path or "a checkpoint"
    line = f"{len(names)} tensors do not come from {source}, and start at random: {first_few(names, 4)}"
    if not can_train:
        raise UserError(f"{line}. This adapter is for another task: start from its base model.")
    if not will_train and not model_args.allow_random_head:
        raise UserError(
            f"{line}. Its scores would mean nothing. Give a fine-tuned model, add --do_train or, for a "
            "baseline, add --allow_random_head."
        )
    (log.info if will_train else log.warning)(line)
