"""How the ranks of one launch find each other at its start, and agree that it has ended well."""

import time
from contextlib import suppress
from typing import Any

from torch.distributed import Store

from ..errors import RankFailure

LEAVING_SECONDS = 5  # how long a rank that has finished waits for the others


def name_attempt(store: Any, my_id: str, my_rank: int, size: int) -> str:
    """Agree on a new key prefix, which is rank 0's id.

    torchrun keeps its store over restarts, and gloo would dial the dead ranks' addresses in it.
    Its restart count will not do, because nodes disagree on it.
    """
    if my_rank != 0:
        store.set(f"everyrank/asks/{my_rank}", my_id)
        attempt = store.get(f"everyrank/answers/{my_id}").decode()
        store.set(f"{attempt}/confirms/{my_rank}", "")
        return attempt
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{my_id}/confirms/{other}"]):  # the first ask may be a dead rank's
            store.set(f"everyrank/answers/{store.get(f'everyrank/asks/{other}').decode()}", my_id)
            if time.monotonic() > deadline:
                raise RankFailure(f"rank {other} did not join the job")
            time.sleep(0.005)
    return my_id


def all_leave(store: Store, size: int, is_willing: bool) -> bool:
    """Whether every rank has finished well, at about this time. All ranks that ask get one answer."""
    deadline = time.monotonic() + LEAVING_SECONDS
    with suppress(RuntimeError):  # the store has gone with rank 0
        is_last = is_willing and store.add("everyrank/leaving", 1) == size
        must_wait = is_willing and not is_last
        while must_wait and not store.check(["everyrank/left"]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return store.compare_set("everyrank/left", "", "all" if is_last else "some") == b"all"
    return False
