"""What a cluster does to a run: shared disks, signals to all, and disks that cannot lock or rename."""

import errno
import fcntl
import multiprocessing
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import faults, tiny
from tests.helpers.launch import alone, contents, read, slow, spawn, weight_gap
from utils_common.storage import lock, owned

pytestmark = pytest.mark.cpu


def wait_a_while_for(path):
    deadline = time.monotonic() + 2
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def save_in_the_worst_order(folder, first, second):
    """If `second` saves too, it reads the list of our files before `first` has put its model there."""
    claimed, new_files = owned.claimed, owned.new_files

    def read_too_early(place):
        owned.claimed, listed = claimed, claimed(place)
        (folder / "has read").touch()
        wait_a_while_for(place / "tokenizer_config.json")
        return listed

    def racing(place, name, **options):
        if name == "model.safetensors" and faults.on_rank(second):
            owned.claimed = read_too_early
        elif name == "model.safetensors" and faults.on_rank(first):
            wait_a_while_for(folder / "has read")
        saves.append(name)
        return new_files(place, name, **options)

    saves, owned.new_files = [], racing
    return saves


@pytest.mark.parametrize(("disks", "extra"), [("00", ""), ("011", ""), ("01", "--use_peft --merge_adapter")])
def test_each_disk_gets_one_whole_model(train, tmp_path, disks, extra):
    for node, disk in enumerate(disks):
        (tmp_path / f"disk{disk}").mkdir(exist_ok=True)
        (tmp_path / f"node{node}").symlink_to(tmp_path / f"disk{disk}")
    nodes = len(disks)
    job = train(
        f"--save_on_each_node {extra} --output_dir {tmp_path}/node{{node}}/out",
        ranks=nodes,
        nodes=nodes,
        before=partial(save_in_the_worst_order, tmp_path, nodes - 2, nodes - 1),
    ).ok()
    for disk in set(disks):
        out = tmp_path / f"disk{disk}/out"
        assert not (out / "earlier").exists() and not list(out.glob(".partial-*"))
        assert read(out / "run_record.json")["finished"] and weight_gap(out, out / "checkpoint-4") == 0
        assert (out / "merged/model.safetensors").exists() == bool(extra)
    assert sum(saves.count("model.safetensors") for saves in job.values) == len(set(disks))


def test_a_run_whose_model_has_gone_is_not_marked_finished(train, tmp_path):
    model = tmp_path / "out/model.safetensors"
    before = partial(faults.at_step, 4, partial(model.unlink, missing_ok=True), 0, "on_prediction_step")
    train("--do_eval", ranks=2, before=before).refused("model.safetensors", "not finished")
    assert not read(tmp_path / "out/run_record.json")["finished"]
    assert "resuming from" in train("--do_eval", ranks=2).ok().log and model.exists()


def test_no_disk_is_marked_finished_while_another_lacks_its_model(train, tmp_path):
    lose = partial((tmp_path / "1/model.safetensors").unlink, missing_ok=True)
    command = f"--do_eval --save_on_each_node --output_dir {tmp_path}/{{node}}"
    before = partial(faults.at_step, 4, lose, 1, "on_prediction_step")
    assert "not finished" in train(command, ranks=2, nodes=2, before=before).log
    assert not read(tmp_path / "0/run_record.json")["finished"]


def save_whatever_happens(folder):
    faults.at_step(3, faults.terminate)
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(40)}, max_steps=10)
    try:
        trainer.train()
    finally:
        trainer.save_model()


def test_a_save_after_an_interruption_does_not_finish_the_run(tmp_path):
    assert spawn(1, save_whatever_happens, tmp_path).codes == [128 + signal.SIGTERM]
    assert (tmp_path / "model.safetensors").exists() and not read(tmp_path / "run_record.json")["finished"]


def save_elsewhere(folder):
    parts = {"train_dataset": tiny.rows(4)}
    trainer = tiny.trainer(folder / "out", trainer=parts, save_on_each_node=True, ddp_timeout=20)
    trainer.train()
    save_in_the_worst_order(folder, 0, 2)
    if trainer.args.should_save:
        trainer.save_model(folder / "final")


def test_the_nodes_first_ranks_may_save_alone_into_one_other_folder(tmp_path):
    spawn(4, save_elsewhere, tmp_path, nodes=2).ok()
    assert (tmp_path / "final/model.safetensors").exists() and not (tmp_path / "final/earlier").exists()


def train_then_save(folder):
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(4)}, save_strategy="no")
    trainer.train()
    before = read(folder / "run_record.json")["finished"]
    trainer.save_model()
    return before, read(folder / "run_record.json")["finished"]


def test_a_script_with_no_job_and_no_checkpoint_is_finished_once_it_saves(tmp_path):
    assert alone(train_then_save, tmp_path) == (False, True)


def signal_every_process(number):
    """As Slurm does. The sender is not the workers' parent."""
    everyone = [worker.pid for worker in multiprocessing.active_children()] + [os.getpid()]
    assert len(everyone) > 1
    subprocess.run(f"kill -{number} {' '.join(map(str, everyone))}", shell=True, check=True)
    time.sleep(0.5)


@pytest.mark.parametrize(
    ("number", "event"),
    [
        (signal.SIGTERM, "on_step_end"),
        (signal.SIGTERM, "on_prediction_step"),
        slow(signal.SIGINT, "on_step_end"),
    ],
)
def test_a_signal_to_every_process_saves_and_stops_cleanly(train, tmp_path, number, event):
    options = "--dataloader_num_workers 2 --save_steps 100 --eval_strategy steps --eval_steps 2"
    before = partial(faults.at_step, 2, partial(signal_every_process, int(number)), None, event)
    job = train(f"{options} --per_device_eval_batch_size 2", ranks=2, before=before)
    assert job.refused("at step 2. Run the same command").codes == [128 + number] * 2
    assert "checkpoint-2" in train(options, ranks=2).ok().log


def end_a_worker(folder):
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(99)}, dataloader_num_workers=1)
    next(batches := iter(trainer.get_train_dataloader()))
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join(20)
    batches.close()
    return worker.exitcode


def test_a_rank_can_still_end_its_own_workers(tmp_path):
    assert alone(end_a_worker, tmp_path) == 0


def die_with_a_blocked_worker(folder):
    rows = [row | {"text": str(row) * 2000} for row in tiny.rows(99)]  # a batch of them fills the pipe
    trainer = tiny.trainer(folder, trainer={"train_dataset": rows}, dataloader_num_workers=1)
    trainer.extra_columns = ("text",)
    next(batches := iter(trainer.get_train_dataloader()))
    (folder / "worker").write_text(str(multiprocessing.active_children()[0].pid))
    time.sleep(0.5)
    faults.kill()
    batches.close()


def test_a_worker_ends_with_its_rank(tmp_path):
    spawn(1, die_with_a_blocked_worker, tmp_path, timeout=30)
    worker, deadline = int((tmp_path / "worker").read_text()), time.monotonic() + 20
    while (is_alive := is_running(worker)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if is_alive:
        os.kill(worker, signal.SIGKILL)
    assert not is_alive


def is_running(pid):
    with suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def without_flock(then=None, code=errno.ENOSYS):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    fcntl.flock, lock.LEASE_SECONDS = flock, 2
    if then:
        then()


def as_if_from_another_host(folder):
    markers = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size < 500]
    changed = 0
    for path in markers:
        if re.search("lock|lease", str(path.relative_to(folder))) and os.uname().nodename in path.read_text():
            path.write_text(path.read_text().replace(os.uname().nodename, "elsewhere"))
            changed += 1
    assert changed


@pytest.mark.parametrize("code", [errno.ENOSYS, slow(errno.ENOLCK)])
def test_without_flock_a_killed_job_does_not_block_its_successor_on_another_host(train, tmp_path, code):
    kill = partial(faults.at_step, 3, faults.kill)
    assert train(before=partial(without_flock, kill, code)).codes == [-9]
    as_if_from_another_host(tmp_path / "out")
    job = train(
        "--per_device_train_batch_size 4", ranks=2, nodes=2, before=partial(without_flock, None, code)
    )
    assert "resuming from" in job.ok().log


def die_while_tokenising():
    import datasets

    datasets.Dataset.map = lambda *_, **__: faults.kill()


def test_without_flock_a_killed_job_does_not_block_the_cache(train, tmp_path):
    cache = f"--cache_dir {tmp_path}/cache"
    assert train(cache, before=partial(without_flock, die_while_tokenising)).codes == [-9]
    as_if_from_another_host(tmp_path / "cache")
    train(cache, before=without_flock, timeout=40).ok()


def test_without_flock_two_live_jobs_exclude_each_other(train, tmp_path):
    pause = partial(faults.at_step, 3, partial(faults.pause, tmp_path))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train, before=partial(without_flock, pause))
        faults.wait_for(tmp_path / "paused")
        try:
            train("--overwrite_output_dir", before=without_flock).refused("Another job")
        finally:
            (tmp_path / "go on").touch()
        first.result().ok()


def lose_the_lease(folder):
    (folder / f"{lock.LOCK}.lease").unlink()
    faults.stall()


def test_a_job_that_has_lost_its_lease_stops_writing(train, tmp_path):
    fault = partial(faults.at_step, 1, partial(lose_the_lease, tmp_path / "out"))
    job = train(before=partial(without_flock, fault), timeout=40)
    assert job.codes == [1] and "Another job may have taken" in job.log


def mount_a_bucket(folder, renames_files):
    def refusing(rename):
        def call(source, target, **options):
            if Path(source).is_relative_to(folder) and (Path(source).is_dir() or not renames_files):
                raise OSError(errno.ENOSYS, "Function not implemented")
            rename(source, target, **options)

        return call

    os.rename, os.replace = refusing(os.rename), refusing(os.replace)
    faults.at_step(0, faults.kill, None, "on_step_begin")


@pytest.mark.parametrize("renames_files", [False, True])
def test_a_folder_that_cannot_rename_is_refused_before_step_1(train, tmp_path, renames_files):
    before = partial(mount_a_bucket, tmp_path / "out", renames_files)
    train(ranks=2, before=before).refused("cannot rename", "copy it to the bucket")
    assert not any(contents(tmp_path / "out").values())


def short_lease():
    lock.LEASE_SECONDS = 2


@pytest.mark.parametrize("lacks_flock", ["the first", "the second"])
def test_two_jobs_exclude_each_other_if_only_one_has_flock(train, tmp_path, lacks_flock):
    pause = partial(faults.at_step, 3, partial(faults.pause, tmp_path))
    first, second = (
        (partial(without_flock, pause), short_lease) if lacks_flock == "the first" else (pause, without_flock)
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, before=first)
        faults.wait_for(tmp_path / "paused")
        intruder = train("--overwrite_output_dir --learning_rate 0.1", before=second)
        (tmp_path / "go on").touch()
    intruder.refused("Another job")
    running.result().ok()
