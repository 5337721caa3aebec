"""What a feature costs: a script's whole `main` with it and without, on a small and on a large input."""

import argparse
import gzip
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

from .growth import SMALL_BERT
from .jobs import GPT2, INSTRUCT
from .machine import cpu_name
from .workers import in_new_processes

WINDOW, STRIDE, SHARDS = 128, 32, 64


class Pair(NamedTuple):
    script: str
    common: str
    feature: str  # the flags with the feature
    plain: str  # and those for the same work without it


def write_rows(path: Path, rows: list[dict]) -> Path:
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:  # type: ignore[operator]
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def windows(data: Path, folder: Path, is_large: bool) -> Pair:
    """8 or 400 texts of 6,000 characters, beside their windows as rows of their own."""
    text, tokenizer = (data / "wikitext2/test.txt").read_text(), AutoTokenizer.from_pretrained(SMALL_BERT)
    texts = [text[start * 3000 :][:6000] for start in range(400 if is_large else 8)]
    cut = tokenizer(texts, truncation=True, max_length=WINDOW, stride=STRIDE, return_overflowing_tokens=True)
    files = [
        write_rows(folder / name, [{"text": one, "label": number % 2} for number, one in enumerate(some)])
        for name, some in (("a.jsonl", texts), ("b.jsonl", tokenizer.batch_decode(cut.input_ids, True)))
    ]
    common = f"--model_name_or_path {SMALL_BERT} --allow_random_head --do_eval --max_seq_length {WINDOW}"
    return Pair(
        "glue", common, f"--validation_file {files[0]} --doc_stride {STRIDE}", f"--validation_file {files[1]}"
    )


def four_bits(data: Path, folder: Path, is_large: bool) -> Pair:
    """LoRA on 2 or 16 problems of GSM8K."""
    rows = f"--train_file {data}/gsm8k/train.head2000.jsonl --max_train_samples {16 if is_large else 2}"
    columns = "--prompt_column_name question --completion_column_name answer"
    common = f"--model_name_or_path {INSTRUCT} --use_peft --do_train --num_train_epochs 1 {rows} {columns}"
    return Pair("clm", common, "--load_in_4bit", "")


def compressed_shards(data: Path, folder: Path, is_large: bool) -> Pair:
    """A step on WikiText's paragraphs, once or ten times over, in 64 gzip files beside one plain file."""
    lines = (data / "wikitext2/test.txt").read_text().splitlines()
    rows = [
        {"text": f"{copy} {line}"} for copy in range(10 if is_large else 1) for line in lines if line.strip()
    ]
    for number in range(SHARDS):
        write_rows(folder / f"part{number}.jsonl.gz", rows[number::SHARDS])
    common = f"--model_name_or_path {GPT2} --do_train --max_steps 1 --block_size 16 --save_strategy no"
    plain = write_rows(folder / "all.jsonl", rows)
    return Pair("clm", common, f"--train_file {folder}/part*.jsonl.gz", f"--train_file {plain}")


def saved_folder_check(data: Path, folder: Path, is_large: bool) -> Pair:
    """One step and the save, of a classifier of 4M or of 135M weights."""
    rows = f"--train_file {data}/banking77/test.csv --max_steps 1 --save_strategy no"
    common = f"--model_name_or_path {INSTRUCT if is_large else SMALL_BERT} --do_train {rows}"
    return Pair("glue", common, "", "--check_saved_model false")


FEATURES: dict[str, Callable[[Path, Path, bool], Pair]] = {
    one.__name__.replace("_", "-"): one for one in (windows, four_bits, compressed_shards, saved_folder_check)
}


def seconds_of(script: str, flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module("datasets").config.HF_DATASETS_CACHE = Path(folder, "cache")  # so it is empty
        sys.argv[1:] = [*flags.split(), "--use_cpu", "--output_dir", f"{folder}/out"]
        start = time.perf_counter()
        importlib.import_module(f"run_{script}").main()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--data", type=Path, default=os.getenv("EVERYRANK_DATA"), help="the data folder")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(f"{cpu_name()}\n\n| feature | input | seconds with it | without | ratio |\n{'|---' * 5}|")
    for name, size in ((name, size) for name in options.features for size in ("small", "large")):
        with tempfile.TemporaryDirectory() as scratch:
            pair, log = FEATURES[name](options.data, Path(scratch), size == "large"), Path(scratch, "log")
            commands = (f"{pair.common} {own}" for own in (pair.feature, pair.plain))
            ours, plain = (in_new_processes(1, 1, log, seconds_of, pair.script, one) for one in commands)
        print(f"| {name} | {size} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
