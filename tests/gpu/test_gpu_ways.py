"""What GPUs do differently, reproduced on any device: reused graph buffers, fp16 and other steps."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from tests.helpers import pretend, tiny, zoo
from tests.helpers.launch import alone, results, script, spawn, weight_gap
from utils_clm.head import SummedLoss
from utils_common.training import records

SGD = "--do_train --do_eval --max_steps 3 --optim sgd --learning_rate 0.1"


def reuse_graph_buffers():
    """A compiler whose outputs are overwritten at the next mark, as those of CUDA graphs are."""
    outputs, marks = [], []

    def compiler(graph, _):
        def run(inputs):
            given = {value.untyped_storage().data_ptr() for value in inputs if torch.is_tensor(value)}
            made = graph(*inputs)
            tensors = [value for value in made if torch.is_tensor(value) and value.is_floating_point()]
            # Only the storage is kept, or autograd would copy a gradient that it can otherwise take over.
            storages = [tensor.untyped_storage() for tensor in tensors]
            outputs.extend(storage for storage in storages if storage.data_ptr() not in given)
            return made

        run._boxed_call = True
        return run

    def mark():
        marks.append(len(outputs))
        while outputs:
            outputs.pop().fill_(0xFF)  # which is NaN

    torch.compiler.cudagraph_mark_step_begin = mark
    torch._dynamo.register_backend(aot_autograd(fw_compiler=compiler), "reusing")
    return marks


@pytest.mark.parametrize(
    ("task", "ranks"),
    [("glue", 1), *(pytest.param(task, 2, marks=pytest.mark.slow) for task in ("glue", "qa", "clm"))],
)
def test_nothing_that_is_still_needed_lies_in_a_graphs_buffers_at_a_mark(flags, tmp_path, task, ranks):
    command = f"{flags(task)} {SGD} --gradient_accumulation_steps 3 --per_device_train_batch_size 2"
    script(task, f"{command} --output_dir {tmp_path}/eager", ranks).ok()
    command += f" --torch_compile_backend reusing --output_dir {tmp_path}/graphs"
    marks = script(task, command, ranks, before=reuse_graph_buffers, timeout=300).ok().values[0]
    assert len(marks) > 6 and all(marks[1:])
    assert weight_gap(tmp_path / "eager", tmp_path / "graphs") < 1e-5
    assert results(tmp_path / "graphs") == pytest.approx(results(tmp_path / "eager"), rel=1e-4)


def test_a_record_that_waits_for_the_device_shares_no_storage_with_the_models_output():
    """A CPU packs each record away at once. A GPU keeps some waiting while further passes run."""
    loss, logits = torch.tensor(2.0), torch.ones(3, 2)
    kept = records.to_host((loss, {"logits": logits}))
    for output in (loss, logits):
        output.fill_(torch.nan)
    assert kept[0] == 2 and kept[1]["logits"].eq(1).all()


def test_the_sliced_heads_gradient_does_not_overflow_in_fp16():
    torch.manual_seed(0)
    # Short rows: many positions have one large hidden state, as first tokens do, and one target.
    hidden, targets = torch.full((256, 8), 400.0), torch.zeros(256, dtype=torch.long)
    weight = (torch.randn(50, 8) / 1000).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        loss = SummedLoss.apply(hidden, weight, None, targets, torch.ones(256)) / 256
    plain = torch.nn.functional.cross_entropy(hidden @ weight.T, targets)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, weight) for one in (loss, plain)), rtol=0.01, atol=0.1
    )


def train_with_overflows(folder, steps):
    trainer = tiny.trainer(folder, trainer={"train_dataset": tiny.rows(8)}, max_steps=steps)
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type)
    trainer.model.classifier.bias.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train()


@pytest.mark.cpu  # a GPU looks only every 16 steps
@pytest.mark.parametrize(("steps", "stop"), [(40, 17), (5, 5)])
def test_a_run_whose_steps_all_overflow_stops(tmp_path, steps, stop):
    job = spawn(2, train_with_overflows, tmp_path, steps)
    assert all(f"stopped at step {stop}: the gradient has overflowed" in log for log in job.logs), job.log


def evaluate_in_bf16_then_save(folder, is_on):
    trainer = tiny.trainer(folder, bf16_full_eval=is_on)
    loss = trainer.evaluate(tiny.rows(8))["eval_loss"]
    trainer.save_model()
    return loss


def test_a_bf16_evaluation_leaves_the_weights_whole(tmp_path):
    full, half = (alone(evaluate_in_bf16_then_save, tmp_path / str(is_on), is_on) for is_on in (False, True))
    assert 0 < abs(full - half) < 0.02
    assert weight_gap(tmp_path / "False", tmp_path / "True") == 0


@pytest.mark.cpu
def test_a_bf16_evaluation_under_fsdp(flags, tmp_path):
    for name, extra in ("full", ""), ("half", "--bf16_full_eval"):
        script("clm", f"{flags('clm')} {SGD} --fsdp {extra} --output_dir {tmp_path}/{name}", 2).ok()
    assert 0 < abs(results(tmp_path / "full")["eval_loss"] - results(tmp_path / "half")["eval_loss"]) < 0.02


def test_a_static_graph_with_accumulation(flags, tmp_path):
    command = f"{flags('glue')} {SGD} --gradient_accumulation_steps 2 --output_dir {tmp_path}"
    script("glue", f"{command}/plain", 2).ok()
    script("glue", f"{command}/static --ddp_static_graph", 2).ok()
    assert weight_gap(tmp_path / "plain", tmp_path / "static") < 1e-5


def train_in_the_backward_pass(folder, accumulation):
    """As transformers sets up its layer-wise optimisers. Returns the updates of one weight."""
    from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

    model, updates = tiny.bert(), []
    model.classifier.bias.register_post_accumulate_grad_hook(lambda weight: updates.append(1))
    optimizer = LayerWiseDummyOptimizer({weight: torch.optim.SGD([weight]) for weight in model.parameters()})
    parts = {"train_dataset": tiny.rows(64, longest=300), "optimizers": (optimizer, None)}
    settings = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": accumulation}
    tiny.trainer(folder, model, trainer=parts, max_steps=2, save_strategy="no", **settings).train()
    return len(updates)


def test_an_optimiser_that_updates_in_the_backward_pass_gets_whole_steps(tmp_path):
    assert alone(train_in_the_backward_pass, tmp_path / "a", 1) == 2
    assert "a step must be a single pass" in spawn(1, train_in_the_backward_pass, tmp_path / "b", 2).log


def train_two_models_in_one(folder):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            base = zoo.save(folder / "base", "llama", "clm")
            self.parts = torch.nn.ModuleList(zoo.HEADS["clm"].from_pretrained(base) for _ in range(2))

        def forward(self, input_ids, labels, **_):
            return {"loss": sum(part(input_ids, labels=labels).loss for part in self.parts)}

    parts = {"train_dataset": tiny.rows(4, language_model=True)}
    return tiny.trainer(folder / "out", Pair(), trainer=parts, max_steps=1).train().global_step


@pytest.mark.cpu
def test_no_part_of_a_model_downloads_kernels(tmp_path):
    assert pretend.alone(train_two_models_in_one, tmp_path) == 1
