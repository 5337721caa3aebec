"""Getting a model ready to run: its padding token, FSDP, the stock Trainer's extras, and evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.debug_utils import DebugOption, DebugUnderflowOverflow
from transformers.integrations.liger import apply_liger_kernel
from transformers.trainer_utils import align_special_tokens

from .. import anatomy, precision, private
from ..arguments import TrainingArguments
from ..collate import PadCollator
from ..data import rows
from ..errors import UserError
from ..storage import weights


def share_padding_token(model: nn.Module, tokenizer: Any, collator: Any, data: Sequence[rows.Rows]) -> None:
    """Give the config and the tokenizer the collator's padding token, by which a decoder finds a row's end.

    `data` is the training data, and then the rest.
    """
    if not isinstance(collator, PadCollator) or not isinstance(tokenizer, PreTrainedTokenizerBase):
        return
    config, token = getattr(weights.core(model), "config", None), collator.pad_token_id
    is_the_end = getattr(config, "pad_token_id", token) is None and token == tokenizer.eos_token_id
    if is_the_end and (data[0] is None or any(rows.some_row_ends_in(part, token) for part in data)):
        return  # it would take a text's own last token for padding; with none, rows go one by one
    if tokenizer.pad_token_id is None and token in tokenizer.all_special_ids:
        tokenizer.pad_token_id = token
    if config is not None and tokenizer.pad_token_id == token and not _counts_from_padding(model):
        config.pad_token_id = config.get_text_config().pad_token_id = token


def _counts_from_padding(model: nn.Module) -> bool:
    """Whether another padding id in the config would move the positions, once the model is loaded again."""
    return (
        isinstance(inner := weights.core(model), PreTrainedModel)
        and anatomy.position_offset(inner) is not None
    )


def insist_on_fsdp(accelerator: Accelerator, options: dict) -> None:
    """Switch FSDP on. On CPUs accelerate falls back to DDP without a word, although FSDP2 works on gloo."""
    state = accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP  # one renews the other
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**options)
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)


def choose_fsdp_units(model: Any, plugin: FullyShardedDataParallelPlugin) -> None:
    """Shard layer by layer. accelerate shards the token embedding itself, and fails to do so twice."""
    if plugin.transformer_cls_names_to_wrap is None and (layers := private.layer_class_names(model)):
        embedding = model.get_input_embeddings()
        units = {type(part).__name__ for part in model.modules() if embedding not in part.modules()}
        plugin.transformer_cls_names_to_wrap = sorted(units.intersection(layers))


@contextmanager
def keeping_ties(model: Any) -> Iterator[None]:
    """Keep tied layers in one FSDP unit where LoRA trains some of their rows, which hides the tie."""
    with ExitStack() as hidden:
        if getattr(getattr(model, "active_peft_config", None), "trainable_token_indices", None):
            for name in ("get_input_embeddings", "get_output_embeddings"):
                hidden.enter_context(anatomy.replaced(model, lambda: None, name))
        yield


def let_fsdp_generate(model: nn.Module) -> None:
    if hasattr(model, "generate"):
        torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")


def apply_extras(model: Any, args: TrainingArguments, tokenizer: object, takes_batches: bool) -> None:
    """Apply Liger, gradient checkpointing and the tokenizer's special tokens, as the stock Trainer does."""
    if args.use_liger_kernel:
        apply_liger_kernel(model, args.liger_kernel_config)
    if args.activation_checkpointing:
        if not getattr(model, "supports_gradient_checkpointing", True):
            name = type(weights.core(model)).__name__
            raise UserError(f"{name} has no gradient checkpointing. Leave that flag out.")
        options = dict(cast(dict, args.activation_checkpointing_kwargs or {}))
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        # Models with code of their own may know it only by its former name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)(options or None, **own)
    if isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin) and hasattr(model, "config"):
        config = model.config.get_text_config()
        padding = getattr(config, "pad_token_id", None)
        sources = (getattr(part, "name_or_path", "") for part in (model, model.config))
        if getattr(tokenizer, "name_or_path", None) not in sources:  # or they are the base's
            align_special_tokens(model, tokenizer)
        if _counts_from_padding(model) or not takes_batches:
            config.pad_token_id = padding if takes_batches else None  # see share_padding_token
    if DebugOption.UNDERFLOW_OVERFLOW in args.debug:
        DebugUnderflowOverflow(model)


def prepare_for_evaluation(model: nn.Module, accelerator: Accelerator, is_sharded: bool) -> None:
    """Give the model autocast and sharding, but not DDP, whose forward pass is a collective."""
    if is_sharded:
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        if is_pending := bool(precision.pending_types(model)):
            model.requires_grad_(
                False
            )  # or accelerate would make each trained weight float32 while it is whole
        with keeping_ties(model):
            accelerator.prepare(model)
        if is_pending:
            precision.settle(model)
            for name, weight in model.named_parameters():
                weight.requires_grad_(name.replace(f"{private.CHECKPOINTED}.", "") in trained)
        let_fsdp_generate(model)
    else:
        accelerator.prepare_model(model, evaluation_mode=True)
    for part in (model, weights.unwrap(model)):
        private.forget_preparation(part)  # or a later train() would let the ranks drift apart


def full_eval_precision(model: Any, args: TrainingArguments, is_sharded: bool) -> AbstractContextManager:
    if not (args.fp16_full_eval or args.bf16_full_eval):
        return nullcontext()
    dtype = torch.float16 if args.fp16_full_eval else torch.bfloat16
    # Shards cannot change their type.
    return torch.autocast(args.device.type, dtype) if is_sharded else weights.cast_for_a_while(model, dtype)
