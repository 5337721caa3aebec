"""Generation beside plain batched calls of `generate`, on tasks of Self-Instruct. Each side runs alone."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from .jobs import INSTRUCT
from .machine import cpu_name
from .measure import trainer_of, use_checkout
from .workers import in_new_processes

TASKS, NEW_TOKENS, LONGEST_TASK = 48, 96, 200  # that last in characters
PLAIN_BATCHES = 16, 48
Timed = tuple[float, list[str]]


def read_tasks(data: Path, count: int, longest: int) -> list[list[dict]]:
    rows = json.loads((data / "chat/self-instruct.json").read_text(encoding="utf-8"))
    texts = [
        text for row in rows if len(text := f"{row['instruction']}\n\n{row['input']}".strip()) <= longest
    ]
    return [[{"role": "user", "content": text}] for text in random.Random(0).sample(texts, count)]


@torch.no_grad()
def plain(tasks: list[list[dict]], batch: int) -> Timed:
    """Batches of like length, padded on the left."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(INSTRUCT, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype="float32", use_kernels=False)
    prompts = tokenizer.apply_chat_template(tasks, add_generation_prompt=True)["input_ids"]
    model(torch.tensor(prompts[:1]))  # the first pass reads the weights from disk
    order, texts = sorted(range(len(tasks)), key=lambda number: -len(prompts[number])), dict[int, str]()
    start = time.perf_counter()
    for numbers in (order[first : first + batch] for first in range(0, len(order), batch)):
        inputs = tokenizer.pad({"input_ids": [prompts[number] for number in numbers]}, return_tensors="pt")
        rows = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        new = tokenizer.batch_decode(rows[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        texts.update(zip(numbers, new, strict=True))
    return time.perf_counter() - start, [texts[number] for number in range(len(tasks))]


def everyrank(tasks: list[list[dict]], folder: Path, checkout: Path | None) -> Timed:
    use_checkout(checkout)
    answer, file = [{"role": "assistant", "content": "Done."}], folder / "tasks.jsonl"
    file.write_text("".join(json.dumps({"messages": task + answer}) + "\n" for task in tasks))
    flags = {"model_name_or_path": INSTRUCT, "validation_file": file, "do_eval": True, "use_cpu": True}
    flags |= {"predict_with_generate": True, "max_new_tokens": NEW_TOKENS}
    trainer = trainer_of("clm", flags | {"output_dir": tempfile.mkdtemp(dir=folder)})
    trainer.answerer.answer(trainer.eval_dataset.select([0]))  # with the checks that a run makes once
    start = time.perf_counter()
    answers = trainer.answerer.answer(trainer.eval_dataset)
    return time.perf_counter() - start, [answer.generation for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.getenv("EVERYRANK_DATA"), help="the data folder")
    parser.add_argument("--earlier", type=Path, help="a checkout of another version, as a further side")
    parser.add_argument("--tasks", type=int, default=TASKS)
    parser.add_argument("--longest", type=int, default=LONGEST_TASK, help="task, in characters")
    options = parser.parse_args()
    tasks = read_tasks(options.data, options.tasks, options.longest)
    with tempfile.TemporaryDirectory() as scratch:
        sides: dict[str, tuple] = {"everyrank": (everyrank, tasks, Path(scratch), None)}
        sides |= {f"plain, in batches of {batch}": (plain, tasks, batch) for batch in PLAIN_BATCHES}
        sides |= {"earlier": (everyrank, tasks, Path(scratch), options.earlier)} if options.earlier else {}
        found = {name: in_new_processes(1, 1, Path(scratch, "log"), *call) for name, call in sides.items()}
    ours, texts = found["everyrank"]
    print(f"{cpu_name()}\n\n| side | seconds | everyrank is | equal texts |\n|---|---|---|---|")
    equal = {name: sum(map(str.__eq__, texts, theirs)) for name, (_, theirs) in found.items()}
    for name, (seconds, _) in found.items():
        print(f"| {name} | {seconds:.1f} | {seconds / ours:.2f}x | {equal[name]} of {len(tasks)} |")
    if min(equal.values()) < 0.9 * len(tasks):  # a near tie may go either way
        sys.exit("The sides' texts differ.")


if __name__ == "__main__":
    main()
