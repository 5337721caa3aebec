"""Reading a model's files, from a folder or the Hub, and refusing weights that do not fit its class."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from . import anatomy, unused
from .errors import UserError
from .flags import ModelArguments
from .storage import files
from .storage.weights import LOADED_APART


@contextmanager
def loading(name: str | None) -> Iterator[None]:
    if name is None:
        raise UserError("Give --model_name_or_path.")
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {error}") from None


def hub_options(model_args: ModelArguments, name: str | None) -> dict:
    """--model_revision belongs to the model's own repository, and an adapter knows its base's."""
    if name == model_args.model_name_or_path:
        revision = model_args.model_revision
    else:
        adapter = _adapter_config(model_args)
        revision = name == adapter.get("base_model_name_or_path") and adapter.get("revision") or "main"
    return {"cache_dir": model_args.cache_dir, "token": model_args.token, "revision": revision}


def _adapter_config(model_args: ModelArguments) -> dict:
    name = model_args.model_name_or_path
    path = name and find_adapter_config_file(name, **hub_options(model_args, name))
    return files.read_json(Path(path)) if path else {}


def adapter_base(model_args: ModelArguments) -> str | None:
    """If --model_name_or_path is an adapter, the model that it adapts."""
    if (adapter := _adapter_config(model_args)) and not adapter.get("base_model_name_or_path"):
        name = model_args.model_name_or_path
        raise UserError(f"The adapter {name} names no base model. Put one into its adapter_config.json.")
    return adapter.get("base_model_name_or_path")


def load(auto_class: Any, name: str | None, model_args: ModelArguments, **options: object) -> Any:
    with loading(name):
        options |= hub_options(model_args, name)
        return auto_class.from_pretrained(name, trust_remote_code=model_args.trust_remote_code, **options)


def folder_of(name: str, model_args: ModelArguments) -> Path:
    """Where a model that has been loaded lies on this disk."""
    options = hub_options(model_args, name)
    return (
        Path(name) if Path(name).is_dir() else Path(str(cached_file(name, "config.json", **options))).parent
    )


def load_weights(
    auto_class: Any, config: PreTrainedConfig, base: str | None, model_args: ModelArguments, options: dict
) -> tuple[PreTrainedModel, list[str]]:
    """The model or, for an adapter, its `base`; and the names of the weights that start at random."""
    name = base or model_args.model_name_or_path
    if base:  # the adapter may have more tokens, and the rows of the others must still come from the base
        own = load(transformers.AutoConfig, base, model_args).get_text_config()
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
        unused.refuse_foreign(left_out, load(transformers.AutoConfig, name, model_args), str(name))
    return model, sorted(new.intersection(weights))


def _load_quietly(
    auto_class: Any, name: str | None, model_args: ModelArguments, **options: object
) -> tuple[Any, set[str], set[str], set[str]]:
    """Load a model, and name the tensors that the checkpoint lacks, has in another size, and has besides."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report takes a screen; ours takes a line
    try:
        options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_kernels": False}
        model, report = load(auto_class, name, model_args, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    resized = {key for key, *_ in report["mismatched_keys"]}
    return model, set(report["missing_keys"]), resized, set(report["unexpected_keys"])
