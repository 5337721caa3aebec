"""All that calls torch.distributed. Every function also works in a plain, unlaunched process."""

import atexit
import os
import sys
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import devices, private
from ..errors import RankFailure, UserError
from . import membership
from .heartbeat import Heartbeat
from .watchdog import Watchdog

T = TypeVar("T")
Group = dist.ProcessGroup | None

PREPROCESSING_TIMEOUT = timedelta(days=7)


@dataclass
class _Job:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    store: Any = None
    # Two gloo groups carry Python objects, so that no message waits for, or stops, a GPU.
    prompt: Group = None  # gives up after --ddp_timeout
    patient: Group = None  # waits for preprocessing
    timeout: float | None = None
    watchdog: Watchdog | None = None
    heartbeat: Any = None
    watches: int = 0
    in_turn: bool = False
    failed: bool = False


_job = _Job()


def launched() -> bool:
    return dist.is_initialized() or "LOCAL_RANK" in os.environ


def rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.getenv("RANK", "0")) if launched() else 0


def local_rank() -> int:
    return int(os.getenv("LOCAL_RANK", rank()))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def job_id() -> str:
    """A name that this launch's ranks share, and no other launch has."""
    return _job.id if _job.store else f"{_job.id}-{os.getpid()}"  # a forked process is another job


def join(backend: str | None = None, timeout: float | None = None) -> None:
    """Form the job. This comes before accelerate's own set-up, which drops the time-out on CPUs."""
    if not launched():
        return
    if _job.store is None:
        _connect(backend)
    if timeout is not None and timeout != _job.timeout:
        # Set only now: ranks may start further apart than a short time-out allows.
        _job.timeout = timeout
        groups: list[Any] = [dist.group.WORLD, _job.prompt]
        for group in groups:
            group.set_timeout(timedelta(seconds=timeout))


def _connect(backend: str | None) -> None:
    _job.id = uuid.uuid4().hex  # forked ranks would share their parent's
    if dist.is_initialized():
        _job.store = private.default_store()
    else:
        store, my_rank, size = next(dist.rendezvous("env://"))
        _job.store = dist.PrefixStore(membership.name_attempt(store, _job.id, my_rank, size), store)
        backend = backend or (f"cpu:gloo,{devices.GPU}:nccl" if devices.gpu().is_available() else "gloo")
        dist.init_process_group(backend, store=_job.store, rank=my_rank, world_size=size)
        atexit.register(_leave)
    _job.prompt = dist.new_group(backend="gloo")
    _job.patient = dist.new_group(backend="gloo", timeout=PREPROCESSING_TIMEOUT)
    _job.id = gather(_job.id)[0]
    if world_size() > 1:
        _job.heartbeat = Heartbeat(_job.id, rank(), world_size(), gather)


def _leave() -> None:
    """NCCL's teardown waits for every rank, so it is only for a job whose ranks all get here."""
    has_failed = _job.failed or hasattr(sys, "last_value")
    if dist.is_initialized() and membership.all_leave(_job.store, world_size(), is_willing=not has_failed):
        dist.destroy_process_group()


def note_failure() -> None:
    _job.failed = True


def backend_for(device: torch.device) -> str:
    named = dict(item.split(":") for item in dist.get_backend_config().split(","))
    return named.get(device.type, "none")


def _gather(value: T, group: Group) -> list[T]:
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def object_group() -> Group:
    """The group that carries Python objects."""
    if _job.in_turn:
        raise UserError(
            "Ranks take turns inside rank_zero_first() and compute_metrics, so they cannot train, "
            "evaluate or save there. Move that call out of the block."
        )
    return _job.prompt


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    return _gather(value, object_group())


def broadcast(value: T, source: int) -> T:
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=source, group=object_group())
    return box[0]


def require_same(digests: Sequence[object], what: str) -> None:
    odd = [number for number, digest in enumerate(digests) if digest != digests[0]]
    if odd:
        raise UserError(
            f"Rank {odd[0]} read different {what} from rank 0. Every rank must see the same rows in "
            "the same order: give any shuffle a fixed seed, and leave the sharding to the Trainer."
        )


def require_agreement(facts: Mapping[str, object], what: str, advice: str, show_values: bool = True) -> None:
    first, *others = gather(dict(facts))
    for number, other in enumerate(others, start=1):
        if odd := [name for name in first | other if first.get(name) != other.get(name)]:
            shown = (
                f"{name} is {other.get(name)}, not {first.get(name)}" if show_values else name
                for name in odd[:4]
            )
            raise UserError(f"Rank {number} has other {what} than rank 0: {'; '.join(shown)}. {advice}")


def from_first_on_node(value: T) -> T:
    return gather(value)[rank() - local_rank()]


def rank_zero_first() -> AbstractContextManager[None]:
    """Run a block on rank 0, then on each other node's first rank, then on the rest.

    Later turns find the cache warm, with or without a shared disk. A turn may outlast
    `--ddp_timeout`, and an exception on any rank is raised on all of them.
    """
    join()
    return _in_turns(_disk_turn(), 3, _job.patient)


def disk_by_disk() -> AbstractContextManager[None]:
    """The order of `rank_zero_first`, for writes that must end within `--ddp_timeout`."""
    return _in_turns(_disk_turn(), 3, _job.prompt)


def together() -> AbstractContextManager[None]:
    """Run a block on all ranks at once, wait for them all, and raise any exception on all."""
    return _in_turns(0, 1, _job.prompt)


def patiently() -> AbstractContextManager[None]:
    """As `together`, for work that may outlast `--ddp_timeout`."""
    gather(None)  # the time-out still holds for getting here
    return _in_turns(0, 1, _job.patient)


def one_at_a_time() -> AbstractContextManager[None]:
    return _in_turns(rank(), world_size(), _job.prompt)


def _disk_turn() -> int:
    return 0 if rank() == 0 else 1 if local_rank() == 0 else 2


@contextmanager
def _in_turns(my_turn: int, turns: int, group: Group) -> Iterator[None]:
    if world_size() == 1 or _job.in_turn:
        yield
        return
    with _watchdog() as watchdog:
        for _ in range(my_turn):
            _end_turn(group)
        _job.in_turn = True
        try:
            yield
        except BaseException as error:  # tokenizers panic with a BaseException
            assert watchdog is not None
            watchdog.sound_alarm(error)  # for ranks that are still deep in this turn
            report = f"rank {rank()} failed:\n{traceback.format_exc()}"
            with suppress(RuntimeError):
                _gather(UserError(str(error)) if isinstance(error, UserError) else RankFailure(report), group)
            raise
        finally:
            _job.in_turn = False
        for _ in range(my_turn, turns):
            _end_turn(group)


def _end_turn(group: Group) -> None:
    failures: list[Exception | None] = _gather(None, group)
    for failure in failures:
        if failure is not None:
            raise failure


@contextmanager
def watched() -> Iterator[None]:
    """No rank gets past this block unless all do. If one fails, the others end with its cause."""
    with _watchdog():
        yield
        gather(None)


@contextmanager
def _watchdog() -> Iterator[Watchdog | None]:
    if world_size() == 1 or _job.watchdog is not None:
        yield _job.watchdog
        return
    _job.watches += 1
    store = dist.PrefixStore(f"everyrank/watch{_job.watches}", _job.store)
    _job.watchdog = watchdog = Watchdog(store, rank(), world_size(), _job.heartbeat)
    try:
        yield watchdog
    except BaseException as error:
        _job.failed = True
        watchdog.stopped.set()
        if cause := watchdog.explain(error):
            raise cause from None
        raise
    finally:
        watchdog.stopped.set()
        _job.watchdog = None


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    """A tensor that FSDP may have spread over the ranks, in full on each of them."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def sharded_like(model_tensor: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's shard of `whole`, if FSDP has sharded `model_tensor`."""
    if not is_sharded(model_tensor) or whole.shape != model_tensor.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model_tensor.device_mesh, model_tensor.placements, src_data_rank=None)
