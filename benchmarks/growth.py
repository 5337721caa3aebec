"""How memory grows with the number of tags, and the time to prepare a conversation with its turns."""

import importlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from utils_clm.chat.targets import Chat
from utils_common.devices import peak_memory_mb

from .jobs import INSTRUCT
from .workers import in_new_processes

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
ROWS, TAGS, TURNS = 20_000, (100, 1000), (50, 500)
MOST_MEMORY, MOST_TIME = 1.25, 12


def memory_of_a_run(tags: int, folder: Path) -> float:
    """The peak MB of a run that trains for a few steps, and scores the tenth of the rows that is held out."""
    generator, path = random.Random(0), folder / f"{tags}.jsonl"
    with path.open("w") as file:
        for number in range(ROWS):
            labels = [f"tag {tag}" for tag in generator.sample(range(tags), 3)]
            print(json.dumps({"text": f"This is ticket {number}.", "labels": labels}), file=file)
    flags = {"model_name_or_path": SMALL_BERT, "train_file": path, "output_dir": folder / str(tags)}
    flags |= {"do_train": True, "do_eval": True, "max_steps": 50, "learning_rate": 1e-3, "use_cpu": True}
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    importlib.import_module("run_glue").main()
    return peak_memory_mb(torch.device("cpu"))


def seconds_to_prepare(turns: int) -> float:
    tokenizer, times = transformers.AutoTokenizer.from_pretrained(INSTRUCT), []
    said = ((role, f"This is turn {turn}.") for turn in range(turns) for role in ("user", "assistant"))
    messages = [{"role": role, "content": text} for role, text in said]
    for _ in range(3):
        chat, start = Chat(tokenizer, True, False), time.perf_counter()
        chat.encode(messages)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        few, many = (in_new_processes(1, 1, log, memory_of_a_run, tags, Path(scratch)) for tags in TAGS)
    short, long = map(seconds_to_prepare, TURNS)
    print("| input | small | ten times that | ratio |\n|---|---|---|---|")
    print(f"| {ROWS:,} rows, {TAGS[0]} tags | {few:,.0f} MB | {many:,.0f} MB | {many / few:.2f} |")
    print(f"| a conversation of {TURNS[0]} answers | {short:.3f} s | {long:.3f} s | {long / short:.1f} |")
    if many > MOST_MEMORY * few or long > MOST_TIME * short:
        sys.exit(f"The memory may grow {MOST_MEMORY} times, and the time {MOST_TIME} times.")


if __name__ == "__main__":
    main()
