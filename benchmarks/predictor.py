"""`load_predictor` beside a bare call of the tokenizer and the model, on one short row and on many."""

import importlib
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from .jobs import SQUAD, SST2

LIMIT = 1.2  # for one row
CONTEXT = "The lighthouse at Harwick was built in 1874, and its lamp stands 41 metres above the sea."
JOBS = {
    "run_glue": (SST2, {"text": "The soup was cold, but the bread made up for it."}),
    "run_qa": (SQUAD, {"question": "When was the lighthouse built?", "context": CONTEXT}),
}


def in_turns(turns: int, *sides: Callable[[], object]) -> list[float]:
    """Each side's median milliseconds."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for side, own in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            own.append(1000 * (time.perf_counter() - start))
    return [median(own) for own in times]


def measure(predict: Any, rows: list[dict], turns: int) -> list[float]:
    @torch.inference_mode()
    def bare() -> None:
        texts = ([row[name] for row in rows] for name in rows[0])
        predict.model(**predict.tokenizer(*texts, padding=True, truncation=True, return_tensors="pt"))

    return in_turns(turns, lambda: predict(rows), bare)


def main() -> None:
    torch.set_num_threads(1)
    print("| script | rows | predictor, ms | bare call, ms | ratio |\n|---|---|---|---|---|")
    ratios = []
    for script, (model, row) in JOBS.items():
        predict, last = importlib.import_module(script).load_predictor(model), list(row)[-1]
        uneven = [row | {last: " ".join([row[last]] * (1 + number % 4))} for number in range(200)]
        for rows, turns in ([row], 101), (uneven, 1):
            ours, bare = measure(predict, rows, turns)
            print(f"| {script} | {len(rows)} | {ours:,.1f} | {bare:,.1f} | {ours / bare:.2f} |")
            ratios.append(ours / bare)
    if max(ratios) > LIMIT:
        sys.exit(f"The predictor takes over {LIMIT} times a bare call.")


if __name__ == "__main__":
    main()
