"""The tests' own ranks must be where the smoke run's table says that they are."""

import os

import pytest

from tests.helpers import launch
from utils_common import TrainingArguments


@pytest.mark.parametrize(
    ("gpus", "ranks", "place"),
    [(0, 2, ("cpu", "gloo")), (1, 1, ("cuda", "nccl")), (1, 2, ("cuda", "gloo")), (2, 2, ("cuda", "nccl"))],
)
def test_any_gpu_is_used(monkeypatch, gpus, ranks, place):
    monkeypatch.setattr(launch, "GPUS", gpus)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert launch.placement(ranks) == place


def test_a_rank_has_none_of_the_fork_servers_variables(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")  # the server was started with it
    assert launch.alone(os.getenv, "NCCL_SOCKET_IFNAME") is None


def fall_back_to_the_cpu(folder):
    TrainingArguments(folder, use_cpu=True)


def test_a_rank_that_should_have_a_gpu_fails_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "placement", lambda ranks: ("cuda", "nccl"))
    job = launch.spawn(1, fall_back_to_the_cpu, str(tmp_path))
    assert job.codes == [1] and "this rank ran on cpu" in job.log
