"""Things that go wrong in a rank. Each function here is a `before` for `launch.script`."""

import os
import resource
import signal
import time

import transformers


def on_rank(rank):
    return rank is None or int(os.getenv("RANK", "0")) == rank


def at_step(step, action, rank=None, event="on_step_end"):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

    def handle(self, args, state, control, **_):
        if state.global_step == step and on_rank(rank):
            action()

    transformers.trainer.DEFAULT_CALLBACKS.append(
        type("Fault", (transformers.TrainerCallback,), {event: handle})
    )


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def send(number):
    os.kill(os.getpid(), number)


def fail(kind=KeyError):
    raise kind("the cause")


def flip_a_bit(path, place=-9):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def stall():
    time.sleep(600)


def terminate_and_stall():
    terminate()
    stall()


def fill_disk():
    """From now on, the system fails any write past 8 kB in a file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


def kill_in_next_save():
    """Die with the weights written, and the optimiser not yet."""
    import torch

    torch.save = lambda *_, **__: kill()


def kill_after(seconds):
    import threading

    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pause(folder):
    (folder / "paused").touch()
    wait_for(folder / "go on")
