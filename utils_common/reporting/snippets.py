"""The code in a model card that loads the model and runs it."""

import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.utils import cached_file

from .. import anatomy
from ..storage import weights

# For each task, the end of its model classes' names and of their auto class's.
HEADS = {
    "text-classification": "ForSequenceClassification",
    "question-answering": "ForQuestionAnswering",
    "text-generation": "ForCausalLM",
}
THIS_FOLDER = 'name = "."  # this folder'
RUNS = {
    "text-classification": """\
classify = pipeline("text-classification", model=model, tokenizer=tokenizer)
print(classify("Your text.", truncation=True, max_length={length}{all_labels}))""",
    "question-answering": """\
question, context = "When did it open?", "It opened in 1874."
inputs = tokenizer(question, context, truncation="only_second", max_length={length}, return_tensors="pt")
outputs = model(**inputs)
places = [place for place, side in enumerate(inputs.sequence_ids()) if side == 1]
spans = [(start, end) for start in places for end in places if start <= end < start + 30]
start, end = max(spans, key=lambda span: outputs.start_logits[0, span[0]] + outputs.end_logits[0, span[1]])
print(context[inputs.token_to_chars(start).start : inputs.token_to_chars(end).end])""",
    "text-generation": """\
generate = pipeline("text-generation", model=model, tokenizer=tokenizer)
prompt = [{{"role": "user", "content": "Who are you?"}}] if tokenizer.chat_template else "Once upon a time"
print(generate(prompt, max_new_tokens=20, do_sample=False))""",
}
IN_WINDOWS = """\
cutting = {{"max_length": {length}, "stride": {stride}, "return_overflowing_tokens": True}}
windows = tokenizer("Your text.", truncation=True, padding=True, return_tensors="pt", **cutting)
del windows["overflow_to_sample_mapping"]
print(model(**windows).logits[:{most}].mean(dim=0))  # a text's logits are the mean of its windows'"""


def task_of(model: torch.nn.Module) -> str | None:
    names = [kind.__name__.replace("LMHeadModel", "ForCausalLM") for kind in type(model).__mro__]
    return next((task for task, head in HEADS.items() if any(name.endswith(head) for name in names)), None)


def usage(
    model: torch.nn.Module, task: str | None, hub_id: str | None, length: int | None, flags: Mapping
) -> str:
    """The lines that load the model with transformers and peft alone, and run it."""
    model, inner = weights.unwrap(model), weights.core(model)
    if not isinstance(inner, PreTrainedModel) or not (model is inner or weights.is_peft(model)):
        return ""
    has_tags = inner.config.problem_type == "multi_label_classification"
    first, adapting = loading_lines(model, str(inner.dtype).removeprefix("torch."))
    lines = [
        f"name = {hub_id!r}" if hub_id else THIS_FOLDER,
        "tokenizer = AutoTokenizer.from_pretrained(name)",
    ]
    lines += ["base = PeftConfig.from_pretrained(name).base_model_name_or_path  # or your copy"] * bool(
        adapting
    )
    lines += ['device = "cpu"  # or your GPU'] * bool(_quantizing(inner))
    run = RUNS.get(str(task), "").format(length=length, all_labels=", top_k=None" if has_tags else "")
    if task == "text-classification" and flags.get("doc_stride") is not None:
        run = IN_WINDOWS.format(length=length, stride=flags["doc_stride"], most=flags["max_windows"])
    body = "\n".join([*lines, *first, *adapting, run]).rstrip()
    used = sorted(set(re.findall(r"\b(Auto\w+|BitsAndBytesConfig|pipeline)[.(]", body)))
    imports = (
        "from peft import PeftConfig, PeftModel\n" * bool(adapting)
        + f"from transformers import {', '.join(used)}\n"
    )
    return imports + "from transformers.utils import cached_file\n" * bool(adapting) + f"\n{body}"


def loading_lines(model: torch.nn.Module, dtype: str) -> tuple[list[str], list[str]]:
    """The lines that load a model from `name`, or else an adapter's `base`; and those that adapt that."""
    inner = weights.core(model)
    kind, options = _class_name(inner), ", trust_remote_code=True" * _is_remote(inner)
    note = "" if kind.startswith("AutoModel") else "  # the class in the training script"
    if not weights.is_peft(model):
        return [f"model = {kind}.from_pretrained(name{options}){note}"], []
    revision = model.active_peft_config.revision
    from_base = f"base, revision={revision!r}{options}" if revision else f"base{options}"
    first = [
        f'config = AutoConfig.from_pretrained(cached_file(name, "{weights.ADAPTER_TASK_CONFIG}"){options})',
        f"own = AutoConfig.from_pretrained({from_base})",
        "config.get_text_config().vocab_size = own.get_text_config().vocab_size",
        f'options = {{"config": config, "dtype": "{dtype}", "ignore_mismatched_sizes": True}}',
    ]
    if quantizing := _quantizing(inner):
        first.append('four_bits = {"device_map": {"": device}, "use_kernels": False}')
        first.append(f'four_bits["quantization_config"] = BitsAndBytesConfig(**{quantizing})')
        first.append("options |= four_bits")
    first.append(f"model = {kind}.from_pretrained({from_base}, **options){note}")
    if weights.LOADED_APART in vars(inner):  # or the backbone would start at random
        own = ", **four_bits" * bool(quantizing)
        backbone = f'AutoModel.from_pretrained({from_base}, dtype="{dtype}"{own})'
        first.append(f"model.{inner.base_model_prefix} = {backbone}")
    if inner.can_generate():
        first.append(f"model.generation_config.eos_token_id = {anatomy.stop_tokens(inner)}")
    size = inner.config.get_text_config().vocab_size
    adapt = 'model = PeftModel.from_pretrained(model, name, torch_device="cpu")'
    return first, [f"model.resize_token_embeddings({size})", adapt]


def _quantizing(model: PreTrainedModel) -> dict:
    """How a model was put into 4 bits as it was loaded, if it was."""
    if not getattr(model, "is_loaded_in_4bit", False) or model.hf_quantizer.pre_quantized:  # type: ignore[union-attr]
        return {}
    settings = model.config.quantization_config.to_dict()
    names = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")
    return {name: settings[name] for name in (*names, "llm_int8_skip_modules")}


def names_for(model: torch.nn.Module) -> dict[str, Any]:
    """What `loading_lines` take to be imported."""
    inner = weights.core(model)
    names = {
        name: getattr(transformers, name, weights.own_class(inner))
        for name in ("AutoConfig", "AutoModel", "BitsAndBytesConfig", _class_name(inner))
    }
    if weights.is_peft(model):
        names |= {"PeftModel": importlib.import_module("peft").PeftModel, "cached_file": cached_file}
    return names


def _is_remote(model: PreTrainedModel) -> bool:
    return weights.own_class(model).__module__.startswith("transformers_modules.")


def _class_name(model: PreTrainedModel) -> str:
    """The auto class that loads this model, if there is one, and else its own class."""
    kind = weights.own_class(model)
    auto = "AutoModelFor" + kind.__name__.replace("LMHeadModel", "ForCausalLM").rpartition("For")[
        2
    ].removesuffix("Simple")
    is_public = kind.__module__.startswith("transformers.") or _is_remote(model)
    auto = "AutoModelForCausalLM" if model.can_generate() and not model.config.is_encoder_decoder else auto
    return auto if is_public and hasattr(transformers, auto) else kind.__name__


def predictor_usage(columns: Sequence[str] | None, hub_id: str | None) -> str:
    """The lines that serve the model with the script's own `load_predictor`, if it has one."""
    if not columns or not hasattr(sys.modules["__main__"], "load_predictor"):
        return ""
    row = repr(dict.fromkeys(columns, "...")).replace("`", r"\x60")  # a backtick must not end the code block
    script = re.sub(r"\W", "_", Path(sys.argv[0]).stem)
    return f"from {script} import load_predictor\n\nprint(load_predictor({hub_id or '.'!r})([{row}]))"
