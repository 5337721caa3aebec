"""The code in a model card that loads the model and runs it."""

import re

import torch
from transformers import PreTrainedModel

from .. import anatomy
from ..storage import weights

# For each task, the end of its model classes' names and of their auto class's.
HEADS = {
    "text-classification": "ForSequenceClassification",
    "question-answering": "ForQuestionAnswering",
    "text-generation": "ForCausalLM",
}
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


def task_of(model: torch.nn.Module) -> str | None:
    names = [kind.__name__.replace("LMHeadModel", "ForCausalLM") for kind in type(model).__mro__]
    return next((task for task, head in HEADS.items() if any(name.endswith(head) for name in names)), None)


def usage(model: torch.nn.Module, task: str | None, hub_id: str | None, length: int | None) -> str:
    model, inner = weights.unwrap(model), weights.core(model)
    if task not in HEADS or not (model is inner or weights.is_peft(model)):
        return ""
    has_tags = inner.config.problem_type == "multi_label_classification"
    auto = f"AutoModel{HEADS[task]}"
    load = [f"model = {auto}.from_pretrained(name)"] if model is inner else _adapter_lines(inner, task, auto)
    run = RUNS[task].format(length=length, all_labels=", top_k=None" if has_tags else "")
    name = f"name = {hub_id!r}" if hub_id else 'name = "."  # this folder'
    body = "\n".join([name, "tokenizer = AutoTokenizer.from_pretrained(name)", *load, run])
    used = [
        one for one in ("AutoModel", auto, "AutoTokenizer", "pipeline") if re.search(rf"\b{one}[.(]", body)
    ]
    peft = "from peft import PeftConfig, PeftModel\n" if weights.is_peft(model) else ""
    return f"{peft}from transformers import {', '.join(used)}\n\n{body}"


def _adapter_lines(model: PreTrainedModel, task: str, auto: str) -> list[str]:
    # repr keeps a label text, and a backtick in it must not end the card's code block.
    labels = repr(model.config.id2label).replace("`", r"\x60")
    options = {
        "text-classification": f", id2label={labels}, problem_type={model.config.problem_type!r}, "
        "ignore_mismatched_sizes=True",
        "question-answering": ", num_labels=2",
    }
    lines = [
        "base = PeftConfig.from_pretrained(name).base_model_name_or_path  # or your copy of the base model",
        f'model = {auto}.from_pretrained(base, dtype="float32"{options.get(task, "")})',
    ]
    if model.base_model_prefix != model.base_model.base_model_prefix:  # or the backbone would start at random
        lines.append(f'model.{model.base_model_prefix} = AutoModel.from_pretrained(base, dtype="float32")')
    if model.can_generate():
        lines.append(f"model.generation_config.eos_token_id = {anatomy.stop_tokens(model)}")
    lines.append(f"model.resize_token_embeddings({model.config.get_text_config().vocab_size})")
    return [*lines, "model = PeftModel.from_pretrained(model, name).merge_and_unload()"]
