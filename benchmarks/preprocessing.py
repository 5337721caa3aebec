"""Reading and tokenising: the time beside the tokenizer alone, the memory, and the size of the cache."""

import importlib
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from huggingface_hub import snapshot_download

from utils_common import models
from utils_common.devices import peak_memory_mb

from .jobs import GPT2, SQUAD, SST2
from .workers import in_new_processes

REPEATS = 7


class _Done(Exception):
    """Preprocessing is over when the model would be loaded."""


def _stop(*_: object, **__: object) -> None:
    raise _Done


def preprocess(task: str, model: str, file: Path, *flags: str) -> tuple[float, float, float]:
    """Seconds without loading the tokenizer, peak MB, and the cache's size over the file's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    folder = snapshot_download(model, local_files_only=True, allow_patterns="*.json")
    vars(models).update(load_model=_stop, load_tokenizer=lambda _: tokenizer)
    with tempfile.TemporaryDirectory() as cache:
        sys.argv[1:] = [
            "--do_train",
            f"--model_name_or_path={folder}",
            f"--train_file={file}",
            f"--cache_dir={cache}",
            *flags,
        ]
        start = time.perf_counter()
        with suppress(_Done):
            importlib.import_module(f"run_{task}").main()
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in Path(cache).rglob("*.arrow"))
    return seconds, peak_memory_mb(torch.device("cpu")), size / file.stat().st_size


def tokenizer_alone(file: Path) -> float:
    texts = [line.partition("\t")[0] for line in file.read_text(encoding="utf-8").splitlines()[1:]]
    tokenizer, start = transformers.AutoTokenizer.from_pretrained(SST2), time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokenizer(texts[first : first + 1000], truncation=True, max_length=128)
    return time.perf_counter() - start


def main() -> None:
    data = Path(os.environ["EVERYRANK_DATA"])
    sst2, text = data / "glue/SST-2/train.tsv", (data / "wikitext2/test.txt").read_text(encoding="utf-8")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        go = partial(in_new_processes, 1, 1, folder / "log")
        pairs = [(go(tokenizer_alone, sst2), go(preprocess, "glue", SST2, sst2)) for _ in range(REPEATS)]
        alone, ours = median(pair[0] for pair in pairs), median(pair[1][0] for pair in pairs)
        print(
            f"SST-2: the tokenizer alone takes {alone:.2f} s, and everyrank {ours / alone:.2f} times that.\n"
        )

        header, *lines = sst2.read_text(encoding="utf-8").splitlines(keepends=True)
        (folder / "million.tsv").write_text(header + "".join(lines * 15), encoding="utf-8")
        for name, times in ("once.txt", 1), ("ten.txt", 10):
            (folder / name).write_text(text * times, encoding="utf-8")
        long = {"question": "Who?", "context": text[:50_000], "answer": "Robert"}
        (folder / "long.jsonl").write_text((json.dumps(long) + "\n") * 256)
        cases = {
            "SST-2, 67,349 rows": ("glue", SST2, sst2),
            "100 of a million rows": ("glue", SST2, folder / "million.tsv", "--max_train_samples=100"),
            "WikiText, 1.3 MB": ("clm", GPT2, folder / "once.txt"),
            "ten times that": ("clm", GPT2, folder / "ten.txt"),
            "SQuAD, 11,877 questions": ("qa", SQUAD, data / "squad/train-v1.1.slice.json"),
            "256 questions on 50,000 characters": ("qa", SQUAD, folder / "long.jsonl"),
        }
        print("| input | seconds | peak MB | cache / input |\n|---|---|---|---|")
        for name, case in cases.items():
            print("| {} | {:.1f} | {:,.0f} | {:.1f} |".format(name, *go(preprocess, *case)), flush=True)


if __name__ == "__main__":
    main()
