"""Measure everyrank beside its baselines, in turns, and print Markdown tables."""

import argparse
import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from .jobs import JOBS, Job, Run
from .machine import cpu_name
from .measure import matmul_rate, measure
from .samples import write_sample
from .turns import Seat, seats
from .workers import FORKS, in_new_processes

COLUMNS = (
    "job | side | real tokens/s | everyrank is | spread | computed | x floor | peak MB | start-up s | scores"
)
CHECK_SHARE = 0.125
Measurement = dict[str, Any]
Measurements = dict[str, list[Measurement]]


class Side(NamedTuple):
    program: str
    ranks: int = 1
    share: float = 1.0  # of the job's rows


SCALING = {
    "a tenth": Side("everyrank", share=0.1),
    "1 rank": Side("everyrank"),
    "2 ranks": Side("everyrank", 2),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--data", type=Path, default=os.getenv("EVERYRANK_DATA"), help="the data folder")
    parser.add_argument("--earlier", type=Path, help="a checkout of another version, as a further side")
    parser.add_argument("--repeats", type=int, default=2, help="how often each job is measured")
    parser.add_argument("--scale", type=float, default=1, help="times the usual rows; try 50 on a GPU")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads for each rank")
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


def take_turns(
    job: Job, sides: dict[str, Side], options: argparse.Namespace, scratch: Path, is_check: bool = False
) -> dict[str, Measurement]:
    """One go of these sides, each in a new process."""
    runs = []
    for side in sides.values():
        folder = Path(tempfile.mkdtemp(dir=scratch))
        sample = write_sample(
            job, options.data, CHECK_SHARE if is_check else options.scale * side.share, folder
        )
        checkout = options.earlier if side.program == "earlier" else None
        runs.append(Run(job, sample, folder / "out", options.bf16, not is_check, checkout))

    def go(side: Side, run: Run, seat: Seat) -> Measurement:
        with seat.taken():
            return in_new_processes(
                side.ranks, options.threads, scratch / "log", measure, run, side.program, seat
            )

    with FORKS.Manager() as manager, ThreadPoolExecutor(len(sides)) as pool:
        return dict(zip(sides, pool.map(go, sides.values(), runs, seats(manager, len(sides))), strict=True))


def measure_job(job: Job, options: argparse.Namespace, scratch: Path) -> Measurements:
    groups = [
        {name: Side(name) for name in (*job.baselines, *["earlier"] * bool(options.earlier), "everyrank")}
    ]
    if options.scaling:  # each on its own, as a rank cannot give up its turn while another still works
        groups = [{name: side} for name, side in SCALING.items()]
    measurements: Measurements = {name: [] for sides in groups for name in sides}
    for sides in groups * options.repeats:
        for name, measurement in take_turns(job, sides, options, scratch).items():
            measurements[name].append(measurement)
    # Dropout's noise would hide a difference, so the scores come from a short go without it.
    for sides in groups if job.trains else ():
        for name, check in take_turns(job, sides, options, scratch, is_check=True).items():
            measurements[name][0]["scores"] = check["scores"]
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
            f"{median(ratios):.2f}x | {spread:.1%}" if side != last else "|",
            f"{middle(side, 'computed'):.0%}" if side != "2 ranks" else "",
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
        rate = in_new_processes(1, options.threads, Path(scratch, "log"), matmul_rate, options.bf16)
        print(f"{cpu_name()}. Matrix products run at {rate / 1e9:,.0f} GFLOP/s.\n")
        print(f"| {COLUMNS} |\n{'|---' * 10}|", flush=True)
        for name in options.jobs:
            measurements = measure_job(JOBS[name], options, Path(scratch))
            report(name, measurements, rate)
            is_loose = options.bf16 or name == "squad-train"  # the stock QA loss counts padding
            if not scores_agree(measurements, 2e-2 if is_loose else 1e-4):
                disagree.append(name)
    if disagree:
        sys.exit(f"The sides' scores differ in {', '.join(disagree)}.")


if __name__ == "__main__":
    main()
