"""A language model's config, and the block size that it allows."""

import transformers

from utils_common import UserError, anatomy, models

from .flags import ClmDataArguments, ClmModelArguments

USUAL_BLOCK_SIZE = 1024


def make_config(
    model_args: ClmModelArguments, tokenizer: transformers.PreTrainedTokenizerBase
) -> transformers.PreTrainedConfig:
    overrides = dict(
        item.partition("=")[::2] for item in (model_args.config_overrides or "").split(",") if item
    )
    try:
        if model_args.model_name_or_path or model_args.config_name:
            config = models.load_config(model_args)
            if overrides:
                config.update_from_string(str(model_args.config_overrides))
            return config
        config = transformers.AutoConfig.for_model(str(model_args.model_type))
        if overrides:
            config.update_from_string(str(model_args.config_overrides))
        # Build it anew from the overrides, so that what follows from them, such as head_dim, does too.
        special = {
            name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        settings = {"vocab_size": len(tokenizer), **special} | {
            name: getattr(config, name) for name in overrides
        }
        return transformers.AutoConfig.for_model(str(model_args.model_type), **settings)
    except UserError:
        raise
    except (ValueError, TypeError) as error:
        raise UserError(f"--model_type or --config_overrides: {str(error)[:200]}") from None


def choose_block_size(
    data_args: ClmDataArguments, config: transformers.PreTrainedConfig, usual: int = USUAL_BLOCK_SIZE
) -> int:
    positions = anatomy.position_limit(config)
    size = min(usual, positions or usual) if data_args.block_size is None else data_args.block_size
    if positions and size > positions:
        raise UserError(f"--block_size {size} is beyond this model's limit of {positions} positions.")
    if size < 2:
        raise UserError("--block_size must be at least 2.")
    if data_args.eval_stride is not None and not 0 < data_args.eval_stride <= size:
        raise UserError(f"--eval_stride must be from 1 to the block size, {size}.")
    return size
