"""Real ranks for the tests, forked from a warm server or started by torchrun. All have a time-out."""

import json
import multiprocessing.connection
import os
import pickle
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "examples" / "data"
INPUTS = ROOT / "tests" / "inputs"
GPUS = torch.cuda.device_count()
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.helpers.preload"])


@dataclass
class Job:
    codes: list
    logs: list
    values: list
    seconds_apart: float  # from the first rank's end to the last one's

    @property
    def log(self):
        return "\n".join(self.logs)

    def ok(self):
        assert set(self.codes) == {0}, f"exit codes {self.codes}\n{self.log}"
        return self

    def refused(self, *words):
        """Every rank failed, with these words and no traceback."""
        assert 0 not in self.codes and "Traceback" not in self.log, self.log
        for word in words:
            assert word in self.log, self.log
        return self


def slow(*values, **options):
    """A further case of a test, which only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def placement(ranks):
    """The device and the backend for so many ranks. With too few GPUs, they share them over gloo."""
    if not GPUS or os.getenv("CUDA_VISIBLE_DEVICES") == "":
        return "cpu", "gloo"
    return "cuda", "nccl" if ranks <= GPUS else "gloo"


def environment(ranks):
    """For a real launcher, whose ranks get a GPU each or none."""
    return os.environ | ({} if placement(ranks)[1] == "nccl" else {"CUDA_VISIBLE_DEVICES": ""})


def _rank_main(variables, place, stem, function, arguments):
    from accelerate import PartialState

    from utils_common.distributed import ranks

    os.environ.clear()  # the fork server's variables are those of whichever test started it
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a normal process
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if place == ("cuda", "gloo"):
        ranks.join("gloo")
    Path(f"{stem}.value").write_bytes(pickle.dumps(function(*arguments)))
    if device := PartialState._shared_state.get("device"):
        assert device.type in (place[0], "pretend"), f"this rank ran on {device}"


def spawn(ranks, function, *arguments, nodes=1, timeout=120):
    """Call `function` on each rank. Nothing ends the survivors of a failure but their own code."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    with tempfile.TemporaryDirectory() as folder:
        stems, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, stem in enumerate(stems):
            place = {"RANK": rank, "LOCAL_RANK": rank % (ranks // nodes), "LOCAL_WORLD_SIZE": ranks // nodes}
            launched = {key: str(value) for key, value in (job | place).items()} if ranks > 1 else {}
            given = (os.environ | launched, placement(ranks), stem, function, arguments)
            processes.append(FORKS.Process(target=_rank_main, args=given))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        multiprocessing.connection.wait([process.sentinel for process in processes], timeout)
        first_end = time.monotonic()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        logs = [stem.with_suffix(".log").read_text() for stem in stems]
        assert not hung, f"still running after {timeout} s:\n" + "\n".join(logs)
        values = [
            pickle.loads(path.read_bytes()) if (path := stem.with_suffix(".value")).exists() else None
            for stem in stems
        ]
        return Job([process.exitcode for process in processes], logs, values, time.monotonic() - first_end)


def script_path(name):
    return name if isinstance(name, Path) else ROOT / "examples" / f"run_{name}.py"


def edited(name, path, *pairs):
    """A user's copy of a script, with each old text in `pairs` replaced by the one after it."""
    source = script_path(name).read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)
    return path


def alone(function, *arguments):
    """What `function` returns in a fresh process. accelerate keeps its state for a process's life."""
    return spawn(1, function, *arguments).ok().values[0]


def _last_files(words):
    """A test's own `--train_file X` replaces the one that the `flags` fixture gave."""
    replaced = {
        n for n, word in enumerate(words) if re.fullmatch(r"--\w+_file", word) and word in words[n + 1 :]
    }
    return [word for n, word in enumerate(words) if not {n, n - 1} & replaced]


def _script_main(name, flags, before, cwd):
    os.chdir(cwd)
    value = before() if before else None
    node = int(os.getenv("RANK", "0")) // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    sys.argv = [str(script_path(name)), *_last_files(shlex.split(flags.replace("{node}", str(node))))]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return value


def script(name, flags, ranks=1, before=None, cwd=".", **options):
    """Run a script on forked ranks. `before` runs first in each, and what it returns comes back."""
    return spawn(ranks, _script_main, name, flags, before, cwd, **options)


def commands(*lines, timeout=240, ranks=2, **options):
    """Run `python LINE` for each line, side by side."""
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(number)) for number in range(len(lines))], []
        options.setdefault("env", environment(ranks))
        python = options.pop("python", sys.executable)
        for line, log in zip(lines, logs, strict=True):
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen([python, *shlex.split(line)], stdout=file, stderr=file, **options)
                )
        deadline = time.monotonic() + timeout
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.poll() is None]
        for process in hung:
            process.send_signal(signal.SIGTERM)  # torchrun passes it on to its ranks
            process.wait(60)
        job = Job([process.returncode for process in processes], [log.read_text() for log in logs], [], 0)
        assert not hung, f"still running after {timeout} s:\n{job.log}"
        return job


def torchrun(ranks=2):
    return (
        f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 "
        f"--master_port {free_port()}"
    )


def without_timings(metrics):
    return {key: value for key, value in metrics.items() if "runtime" not in key and "per_second" not in key}


def read(path):
    return json.loads(Path(path).read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results(folder, name="all"):
    return without_timings(read(Path(folder, f"{name}_results.json")))


def history(folder, key):
    return {
        entry["step"]: entry[key]
        for entry in read(Path(folder, "trainer_state.json"))["log_history"]
        if key in entry
    }


def weight_gap(first, second):
    """The largest difference between any weight of two saved models."""
    from safetensors.torch import load_file

    first, second = (load_file(next(Path(folder).glob("*model.safetensors"))) for folder in (first, second))
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
