"""What `./run_all.sh` runs: train each task on two processes, then check its scores on one."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from .events import read_events

OUTPUTS = Path("outputs/run_all")
GPUS = torch.cuda.device_count()
# GPU kernels may sum in another order on another card. On CPUs the scores must be equal.
TOLERANCE = 1e-4 if GPUS else 0.0
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Task(NamedTuple):
    model: str
    data: str
    flags: str  # for training and evaluation
    training: str
    headline: str
    good: tuple[float, float]  # where a trained model's headline score lies, far from chance


TASKS = {
    "glue": Task(
        ENCODER,
        "reviews_{}.csv",
        "--metric examples/error_rate.py",
        "--learning_rate 2e-4",
        "accuracy",
        (0.8, 1),
    ),
    "qa": Task(
        ENCODER, "questions_{}.json", "", "--learning_rate 3e-4 --num_train_epochs 6", "f1", (70, 100)
    ),
    "clm": Task(
        "distilbert/distilgpt2",
        "logbook_{}.txt",
        "--block_size 64",
        "--learning_rate 3e-4 --per_device_train_batch_size 2 --num_train_epochs 2",
        "perplexity",
        (1, 5),
    ),
}


def launch(name: str, processes: int, model: str | Path, flags: str) -> tuple[dict[str, float], Path]:
    """Run a script under torchrun. Return its evaluation scores, timings aside, and its folder."""
    task, folder = TASKS[name], OUTPUTS / f"{name}-{processes}"
    sharing = "--ddp_backend gloo" if 0 < GPUS < processes else ""
    command = (
        f"--nproc_per_node {processes} --standalone --local_addr 127.0.0.1 examples/run_{name}.py "
        f"--model_name_or_path {model} --validation_file examples/data/{task.data.format('dev')} --do_eval "
        f"--output_dir {folder} {sharing} {task.flags} {flags}"
    ).split()
    log = folder.with_suffix(".log")
    print(f"run_{name}.py on {processes} (log: {log})", flush=True)
    # The thread count decides the order of a sum, so both runs get the same.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        if subprocess.run(torchrun + command, stdout=file, stderr=file, env=environment).returncode:
            sys.exit(log.read_text())
    results = json.loads((folder / "eval_results.json").read_text())
    scores = {key.removeprefix("eval_"): value for key, value in results.items() if key.startswith("eval_")}
    return {
        key: value for key, value in scores.items() if not key.endswith(("runtime", "per_second"))
    }, folder


def check(name: str) -> list[tuple[str, ...]]:
    task = TASKS[name]
    training = f"--do_train --train_file examples/data/{task.data.format('train')} {task.training}"
    two, folder = launch(
        name, 2, task.model, f"{training} --logging_steps 2 --save_strategy no --overwrite_output_dir"
    )
    one, _ = launch(name, 1, folder, "")
    events, lines = read_events(folder), []
    for metric in sorted(two.keys() | one.keys()):
        values = (
            two.get(metric, math.nan),
            one.get(metric, math.nan),
            events.get(f"eval/{metric}", [(0, math.nan)])[-1][1],
        )
        verdict = "ok"
        if not math.isclose(values[0], values[1], rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            verdict = "MISMATCH"
        elif not math.isclose(values[0], values[2], rel_tol=1e-6):  # TensorBoard keeps float32
            verdict = "NOT LOGGED"
        elif metric == task.headline and not task.good[0] <= values[0] <= task.good[1]:
            verdict = "POOR SCORE"
        lines.append((name, metric, *(f"{value:.6g}" for value in values), verdict))
    return lines


def main() -> None:
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    lines = [line for name in TASKS for line in check(name)]
    where = {0: "CPUs", 1: "one GPU (two gloo ranks, then one NCCL rank)"}.get(GPUS, "GPUs, over NCCL")
    print(f"\nOn {where}, with a tolerance of {TOLERANCE:g}:\n")
    for line in [("task", "metric", "2 processes", "1 process", "TensorBoard", ""), *lines]:
        print("{:<6}{:<15}{:>12}{:>12}{:>13}  {}".format(*line).rstrip())
    sys.exit(any(line[-1] != "ok" for line in lines))


if __name__ == "__main__":
    main()
