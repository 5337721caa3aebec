"""Measure everyrank beside its baselines, in turns, and print Markdown tables."""

import argparse
import math
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from .jobs import JOBS, Run
from .measure import matmul_rate, measure
from .samples import write_sample
from .workers import in_new_processes

COLUMNS = (
    "job | side | real tokens/s | everyrank is | spread | padding | x floor | peak MB | start-up s | scores"
)
CHECK_SHARE = 0.125
Measurements = dict[str, list[dict[str, Any]]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--data", type=Path, default=os.getenv("EVERYRANK_DATA"), help="the data folder")
    parser.add_argument("--repeats", type=int, default=2, help="turns for each side")
    parser.add_argument("--scale", type=float, default=1, help="times the usual rows; try 50 on a GPU")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads for each side")
    parser.add_argument("--bf16", action="store_true", help="mixed precision on all sides")
    parser.add_argument(
        "--scaling", action="store_true", help="everyrank alone: 1 and 2 ranks, and a tenth of the rows"
    )
    options = parser.parse_args()
    if options.data is None or not set(options.jobs) <= JOBS.keys():
        parser.error(f"give --data or EVERYRANK_DATA, and jobs from {', '.join(JOBS)}")
    if any(JOBS[name].is_chat for name in options.jobs) and not options.scaling and not find_spec("trl"):
        parser.error('the chat jobs need TRL: pip install ".[benchmark]"')
    return options


def take_turns(name: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    job = JOBS[name]
    # For each side: its program, ranks, threads and share of the rows.
    sides = {side: (side, 1, options.threads, 1.0) for side in (*job.baselines, "everyrank")}
    if options.scaling:
        sides = {
            "a tenth": ("everyrank", 1, 1, 0.1),
            "1 rank": ("everyrank", 1, 1, 1.0),
            "2 ranks": ("everyrank", 2, 1, 1.0),
        }

    def go(program: str, ranks: int, threads: int, share: float, dropout: bool = True) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        sample = write_sample(job, options.data, options.scale * share, folder)
        run = Run(job, sample, folder / "out", options.bf16, dropout)
        return in_new_processes(ranks, threads, scratch / "log", measure, run, program)

    measurements: Measurements = {side: [] for side in sides}
    for _ in range(options.repeats):
        for side, way in sides.items():
            measurements[side].append(go(*way))
    if job.trains:  # dropout's noise would hide a difference, so the scores come from a short go without it
        for side, (program, ranks, threads, _share) in sides.items():
            check = go(program, ranks, threads, CHECK_SHARE / options.scale, dropout=False)
            measurements[side][0]["scores"] = check["scores"]
    return measurements


def report(name: str, measurements: Measurements, rate: float) -> None:
    def middle(side: str, key: str) -> float:
        return median(measurement[key] for measurement in measurements[side])

    speeds = {side: [run["tokens"] / run["seconds"] for run in runs] for side, runs in measurements.items()}
    last = list(measurements)[-1]
    for side, runs in measurements.items():
        ratios = [ours / theirs for ours, theirs in zip(speeds[last], speeds[side], strict=True)]
        spread = (max(ratios) - min(ratios)) / median(ratios)
        cells = (
            f"{name} | {side} | {median(speeds[side]):,.0f}",
            f"{median(ratios):.2f}x | {spread:.0%}" if side != last else "|",
            f"{middle(side, 'padding'):.0%}" if side != "2 ranks" else "",
            f"{middle(side, 'seconds') / (middle(side, 'flops') / rate):.2f}" if side != "2 ranks" else "",
            f"{middle(side, 'memory_mb'):,.0f} | {middle(side, 'start_up'):.1f}",
            ", ".join(f"{key} {value:.5g}" for key, value in runs[0]["scores"].items()),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def scores_agree(measurements: Measurements, tolerance: float) -> bool:
    scores = [runs[0]["scores"] for side, runs in measurements.items() if side != "a tenth"]
    return all(
        math.isclose(score[key], scores[0][key], rel_tol=tolerance) for score in scores for key in score
    )


def main() -> None:
    options, disagree = parse(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_DATASETS_CACHE"] = scratch  # every side tokenises, every time
        threads = 1 if options.scaling else options.threads
        rate = in_new_processes(1, threads, Path(scratch, "log"), matmul_rate, options.bf16)
        print(
            f"Matrix products run at {rate / 1e9:,.0f} GFLOP/s.\n\n| {COLUMNS} |\n{'|---' * 10}|", flush=True
        )
        for name in options.jobs:
            measurements = take_turns(name, options, Path(scratch))
            report(name, measurements, rate)
            # The stock QA loss counts padding, and TRL also scores the line break after an answer's end.
            is_loose = options.bf16 or name == "squad-train" or JOBS[name].is_chat
            if not scores_agree(measurements, 2e-2 if is_loose else 1e-4):
                disagree.append(name)
    if disagree:
        sys.exit(f"The sides' scores differ in {', '.join(disagree)}.")


if __name__ == "__main__":
    main()
