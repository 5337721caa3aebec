"""Compiled runs give the same metrics, under the same tags, from few graphs."""

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.compiled import MODES, check_compiled_run
from tests.helpers.launch import alone, slow


@pytest.mark.parametrize(
    ("task", "mode", "ranks"),
    [
        ("glue", "max-autotune", 1),  # each rank compiles for half a minute
        *(
            pytest.param(task, mode, 2, marks=pytest.mark.slow)
            for task in ("glue", "qa", "clm")
            for mode in MODES
        ),
    ],
)
def test_a_compiled_run_logs_what_an_eager_one_does(flags, tmp_path, task, mode, ranks):
    check_compiled_run(flags, tmp_path, task, mode, ranks)


def count_graphs(folder, mode, kind):
    """The shapes of all tensors that each call of a compiled graph got, in training and in evaluation."""
    shapes = set()

    def compiler(graph, _, **options):
        def run(*inputs):
            given = tuple(value.shape for value in inputs if torch.is_tensor(value))
            shapes.add((torch.is_grad_enabled(), given))
            return graph(*inputs)

        return run

    torch._dynamo.register_backend(compiler, "counting")
    data = tiny.rows(203, longest=300)
    parts = {"train_dataset": kind(data), "eval_dataset": kind(data[:101])}
    settings = {"torch_compile_backend": "counting", "torch_compile_mode": mode} if mode else {}
    trainer = tiny.trainer(
        folder, trainer=parts, num_train_epochs=1, optim="sgd", learning_rate=0.01, **settings
    )
    trainer.train()
    losses = [trainer.evaluate(rows)["eval_loss"] for rows in (None, tiny.rows(45, longest=500))]
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], shapes, losses


@pytest.mark.slow
def test_rows_of_many_lengths_make_few_graphs(tmp_path):
    graphs, *_ = alone(count_graphs, tmp_path, "default", list)
    assert 2 <= graphs <= 6  # for training and evaluation each: fixed, any length, any length and rows


@pytest.mark.parametrize("kind", [list, slow(tiny.SizedStream)])
def test_cuda_graphs_are_recorded_for_8_shapes_at_most(tmp_path, kind):
    _, shapes, losses = alone(count_graphs, tmp_path / "graphs", "reduce-overhead", kind)
    assert 4 <= len(shapes) <= 8 and {is_training for is_training, *_ in shapes} == {True, False}
    assert losses == pytest.approx(alone(count_graphs, tmp_path / "eager", None, kind)[2], abs=1e-5)
