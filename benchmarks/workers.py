"""Fresh processes for the measurements, forked from a server that has paid for the imports."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["benchmarks.measure", "run_glue", "run_qa", "run_clm", "sklearn.metrics", "scipy.stats"]
PRELOADED += [f"transformers.models.{kind}.modeling_{kind}" for kind in ("distilbert", "gpt2", "llama")]


def _call(variables: dict[str, str], threads: int, log: Path, function: Callable, arguments: tuple) -> Any:
    import torch

    os.environ.update(variables)
    torch.set_num_threads(threads)
    if not torch.cuda.device_count():  # on a shared machine, each core has a speed of its own
        cores, first = sorted(os.sched_getaffinity(0)), int(variables.get("RANK", 0)) * threads
        os.sched_setaffinity(0, cores[first : first + threads] or cores)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    return function(*arguments)


def in_new_processes(ranks: int, threads: int, log: Path, function: Callable, *arguments: Any) -> Any:
    """Call `function` on each rank of a new job, and return what rank 0 does."""
    FORKS.set_forkserver_preload(PRELOADED)  # not on import, where it would replace the tests' list
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(ranks),
        }
    with ProcessPoolExecutor(ranks, FORKS) as pool:
        calls = []
        for rank in map(str, range(ranks)):
            variables = meeting | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables["OMP_NUM_THREADS"] = str(threads)
            calls.append(pool.submit(_call, variables, threads, log, function, arguments))
        return [call.result() for call in calls][0]
