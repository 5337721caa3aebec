"""Compiled runs give the same metrics, under the same tags, from few graphs."""

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.compiled import MODES, check_compiled_run
from tests.helpers.launch import spawn


@pytest.mark.parametrize(
    ("task", "mode"),
    [
        pytest.param(task, mode, marks=() if (task, mode) == ("glue", "max-autotune") else pytest.mark.slow)
        for task in ("glue", "qa", "clm")
        for mode in MODES
    ],
)
def test_a_compiled_run_logs_what_an_eager_one_does(flags, tmp_path, task, mode):
    check_compiled_run(flags, tmp_path, task, mode)


def count_graphs(folder):
    shapes = set()
    data = tiny.rows(203, longest=300)
    trainer = tiny.trainer(
        folder, trainer={"train_dataset": data}, num_train_epochs=1, torch_compile_backend="eager"
    )
    begin = trainer.preparation.begin_pass  # it sees each batch, outside the compiled code
    trainer.preparation.begin_pass = lambda inputs: shapes.add(inputs["input_ids"].shape) or begin(inputs)
    trainer.train()
    trainer.evaluate(data)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], shapes


def test_rows_of_many_lengths_make_few_shapes_and_few_graphs(tmp_path):
    graphs, shapes = spawn(1, count_graphs, tmp_path, timeout=300).ok().values[0]
    longest = max(len(row["input_ids"]) for row in tiny.rows(203, longest=300))
    assert {width for _, width in shapes} <= {32, 64, 128, 192, 256, longest}
    assert len(shapes) <= 8  # CUDA graphs are recorded once for each
    assert 2 <= graphs <= 6  # for training and evaluation each: fixed, any length, any length and rows
