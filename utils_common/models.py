"""Loading a config, a tokenizer and a model, with or without a LoRA adapter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file, find_adapter_config_file

from . import anatomy, devices, lengths, lora, memory, precision, private, quantization, remembered, unused
from .arguments import TrainingArguments
from .console import log
from .display import first_few
from .errors import UserError
from .flags import ModelArguments
from .storage import files
from .storage.weights import ADAPTER_TASK_CONFIG, LOADED_APART


@contextmanager
def _loading(name: str | None) -> Iterator[None]:
    if name is None:
        raise UserError("Give --model_name_or_path.")
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {error}") from None


def _hub_options(model_args: ModelArguments, name: str | None) -> dict:
    """--model_revision belongs to the model's own repository, and an adapter knows its base's."""
    if name == model_args.model_name_or_path:
        revision = model_args.model_revision
    else:
        adapter = _adapter_config(model_args)
        revision = name == adapter.get("base_model_name_or_path") and adapter.get("revision") or "main"
    return {"cache_dir": model_args.cache_dir, "token": model_args.token, "revision": revision}


def _adapter_config(model_args: ModelArguments) -> dict:
    name = model_args.model_name_or_path
    path = name and find_adapter_config_file(name, **_hub_options(model_args, name))
    return files.read_json(Path(path)) if path else {}


def _adapter_base(model_args: ModelArguments) -> str | None:
    """If --model_name_or_path is an adapter, the model that it adapts."""
    if (adapter := _adapter_config(model_args)) and not adapter.get("base_model_name_or_path"):
        name = model_args.model_name_or_path
        raise UserError(f"The adapter {name} names no base model. Put one into its adapter_config.json.")
    return adapter.get("base_model_name_or_path")


def _load(auto_class: Any, name: str | None, model_args: ModelArguments, **options: object) -> Any:
    with _loading(name):
        options |= _hub_options(model_args, name)
        return auto_class.from_pretrained(name, trust_remote_code=model_args.trust_remote_code, **options)


def load_config(model_args: ModelArguments) -> PreTrainedConfig:
    name = model_args.config_name or model_args.model_name_or_path
    with _loading(name):
        base = None if model_args.config_name else _adapter_base(model_args)
    if base:  # the adapter's own config has its labels
        try:
            name = cached_file(str(name), ADAPTER_TASK_CONFIG, **_hub_options(model_args, name)) or base
        except OSError:  # another program's adapter has none
            name = base
    return _load(transformers.AutoConfig, name, model_args)


def load_tokenizer(model_args: ModelArguments) -> Tokenizer:
    name = model_args.tokenizer_name or model_args.model_name_or_path
    tokenizer = _load(transformers.AutoTokenizer, name, model_args, use_fast=model_args.use_fast_tokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what a folder with no vocabulary loads as
        raise UserError(f"{name} has no tokenizer files. Give --tokenizer_name.")
    remembered.note_tokenizer(tokenizer, str(name), _hub_options(model_args, name))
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
    name, base = model_args.model_name_or_path, _adapter_base(model_args)
    has_adapter = bool(base or model_args.use_peft)
    dtype = precision.type_to_load(options.get("dtype", "float32"), args, has_adapter, will_train)
    options = _loading_options(auto_class, config, model_args, args, dtype) | options | {"dtype": dtype}
    if model_args.load_in_4bit and will_train and not has_adapter:
        raise UserError("Weights in 4 bits cannot be trained. Add --use_peft to train an adapter on them.")
    if (
        args is not None and will_train and not has_adapter
    ):  # the folder is scored in the type that it is trained in
        args.provenance.saved = {one: value for one, value in args.provenance.saved.items() if one != "dtype"}
        args.provenance.saved |= {"dtype": "bfloat16"} if args.pure_bf16 else {}
    if args is not None and devices.is_cpu(args.device) and (args.shards_model or model_args.load_in_4bit):
        memory.give_back_freed_blocks()  # these make and drop a copy of each layer in each pass
    if is_mapped := bool(name and args and args.shards_model and dtype != "auto"):
        options["dtype"], config.dtype = "auto", None  # the files' own type, whatever the config says
    if name is not None:
        model, new_weights = _load_pretrained(auto_class, config, base, model_args, options)
        vars(model).update({precision.PENDING: dtype} if is_mapped else {})
        quantization.keep_layout(model)
        for head in anatomy.head_names(model) if is_mapped and not model.can_generate() else ():
            model.get_submodule(head).to(dtype)  # an adapter copies it now
        if args is not None and (is_mapped or has_adapter) and not args.pure_bf16:
            _start_in_float32(model, new_weights, args.seed)
    elif model_args.use_peft:
        raise UserError("--use_peft needs a pretrained model. Give --model_name_or_path.")
    else:
        own = {
            "dtype": None if dtype == "auto" else dtype,
            "attn_implementation": model_args.attn_implementation,
        }
        model = auto_class.from_config(config, trust_remote_code=model_args.trust_remote_code, **own)
        new_weights = [key for key, _ in model.named_parameters()]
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
        lora.require_same_base(model, _folder_of(str(base or name), model_args), is_new=not base)
    if base:
        model = lora.load_adapter(model, str(name), will_train, _hub_options(model_args, name))
        lora.refuse_ignored_flags(model, model_args, args.provenance.given if args else ())
        new_weights = lora.not_covered(model, new_weights)
    elif model_args.use_peft:
        unlearnt = unlearnt_tokens(model) if unlearnt_tokens else ()
        model = lora.add_adapter(model, model_args, new_weights, {*new_tokens, *unlearnt})
    if new_weights:
        _report_random(new_weights, model_args, will_train, can_train=not base)
    return model


def _loading_options(
    auto_class: Any,
    config: PreTrainedConfig,
    model_args: ModelArguments,
    args: TrainingArguments | None,
    dtype: Any,
) -> dict:
    options = {"attn_implementation": name} if (name := model_args.attn_implementation) else {}
    if not model_args.load_in_4bit:
        return options
    if args is not None and (args.shards_model or args.torch_compile):
        raise UserError("--load_in_4bit goes with neither --fsdp nor compilation. Drop one of them.")
    device = torch.device("cpu") if args is None else args.device
    remote = {"trust_remote_code": model_args.trust_remote_code}
    return options | quantization.loading_options(auto_class, config, dtype, device, **remote)


def _start_in_float32(model: PreTrainedModel, new_weights: list[str], seed: int) -> None:
    """Draw the new weights as a float32 model would, so that the files' type leaves no trace in them."""
    if model.dtype != torch.float32 and new_weights:
        transformers.set_seed(seed)
        for name, part in model.named_modules():
            if (own := dict(part.named_parameters(name, recurse=False))) and own.keys() <= set(new_weights):
                precision.widen(own.values())
                private.initialize(model, part)


def _folder_of(name: str, model_args: ModelArguments) -> Path:
    """Where a model that has been loaded lies on this disk."""
    options = _hub_options(model_args, name)
    return (
        Path(name) if Path(name).is_dir() else Path(str(cached_file(name, "config.json", **options))).parent
    )


def _load_pretrained(
    auto_class: Any, config: PreTrainedConfig, base: str | None, model_args: ModelArguments, options: dict
) -> tuple[PreTrainedModel, list[str]]:
    """The model or, for an adapter, its `base`; and the names of the weights that start at random."""
    name = base or model_args.model_name_or_path
    if base:  # the adapter may have more tokens, and the rows of the others must still come from the base
        own = _load(transformers.AutoConfig, base, model_args).get_text_config()
        config.get_text_config().vocab_size = own.vocab_size
    model, missing, resized, left_out = _load_quietly(auto_class, name, model_args, config=config, **options)
    if resized and not base and not getattr(model_args, "ignore_mismatched_sizes", False):
        hint = " Add --ignore_mismatched_sizes to start it anew."
        raise UserError(
            f"{name}: the saved {min(resized)} has another size than this run needs."
            f"{hint if hasattr(model_args, 'ignore_mismatched_sizes') else ''}"
        )
    weights, head = [key for key, _ in model.named_parameters()], anatomy.head_names(model)
    backbone = {key for key in weights if key.partition(".")[0] not in head}
    new = missing | resized
    if len(backbone & missing) > len(backbone) / 2 and model.base_model is not model:
        # Some task classes keep the backbone under another name than checkpoints do. It loads on its own.
        options = options | {"config": model.config, "dtype": model.dtype}
        alone, *lacking, _ = _load_quietly(transformers.AutoModel, name, model_args, **options)
        if type(alone) is type(model.base_model):
            setattr(model, model.base_model_prefix, alone)
            vars(model)[LOADED_APART] = True
            new = (new - backbone) | {f"{model.base_model_prefix}.{key}" for keys in lacking for key in keys}
    if len(backbone & new) > len(backbone) / 2:
        raise UserError(
            f"{name} lacks {len(backbone & new)} of the {len(backbone)} tensors of a {config.model_type} "
            f"backbone, such as {min(backbone & new)}. Its weights go by other names, or belong to another "
            "config."
        )
    if (embedding := anatomy.embedding_name(model)) in (new - resized).intersection(weights):
        raise UserError(f"{name} has no {embedding}, so its token embedding would start at random.")
    if left_out and not model_args.drop_unused_weights:
        unused.refuse_foreign(left_out, _load(transformers.AutoConfig, name, model_args), str(name))
    return model, sorted(new.intersection(weights))


def _load_quietly(
    auto_class: Any, name: str | None, model_args: ModelArguments, **options: object
) -> tuple[Any, set[str], set[str], set[str]]:
    """Load a model, and name the tensors that the checkpoint lacks, has in another size, and has besides."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report takes a screen; ours takes a line
    try:
        options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_kernels": False}
        model, report = _load(auto_class, name, model_args, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    resized = {key for key, *_ in report["mismatched_keys"]}
    return model, set(report["missing_keys"]), resized, set(report["unexpected_keys"])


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
