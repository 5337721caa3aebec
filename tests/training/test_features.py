"""What people use of transformers.Trainer works in our loop too."""

import os
import sys
import types

import pytest
import torch
import transformers

from tests.helpers import tiny
from tests.helpers.launch import alone, read, spawn, weight_gap
from utils_common import Trainer, TrainingArguments
from utils_common.collate import PadCollator

pytestmark = pytest.mark.cpu
ROWS = tiny.rows(8)
EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


def recorder(diary):
    def note(name):
        return lambda self, args, state, control, **_: diary.append((name, state.global_step))

    return type("Recorder", (transformers.TrainerCallback,), {name: note(name) for name in EVENTS})


def hear_events(folder, stock):
    diary = []
    settings = {
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2},
        **{"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True},
    }
    kinds = (transformers.Trainer, transformers.TrainingArguments) if stock else (Trainer, TrainingArguments)
    rows = [{"input_ids": [5, 6, 7], "labels": 1}] * 8
    trainer = kinds[0](
        tiny.bert(), kinds[1](folder, **settings), PadCollator(0), rows, rows, callbacks=[recorder(diary)]
    )
    trainer.train()
    # An epoch's end comes before its last step's log here, so that a save follows the epoch's evaluation.
    return [event for event in diary if event[0] != "on_epoch_end"], sorted(diary)


def test_callbacks_hear_what_the_stock_trainer_tells_them(tmp_path):
    assert alone(hear_events, tmp_path / "ours", False) == alone(hear_events, tmp_path / "stock", True)


def steer(folder):
    class Steering(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, train_dataloader, **_):
            assert model is trainer.model and optimizer is trainer.optimizer and len(train_dataloader) == 4
            control.should_epoch_stop = state.global_step == 1
            control.should_save = control.should_log = state.global_step == 2
            control.should_training_stop = state.global_step == 3

    parts = {"train_dataset": ROWS, "callbacks": [Steering]}
    trainer = tiny.trainer(folder, trainer=parts, per_device_train_batch_size=2)
    return trainer.train().global_step, trainer.state.log_history[0]


def test_a_callback_can_end_an_epoch_log_save_and_stop(tmp_path):
    steps, logged = alone(steer, tmp_path)
    assert (steps, logged["step"], logged["epoch"]) == (3, 2, 1.25)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def train_by_sgd(folder, way):
    """Each way doubles the step of plain SGD at rate 0.1."""

    class Doubling(Trainer):
        def training_step(self, *arguments):
            return super().training_step(*arguments) + super().training_step(*arguments)

    class Swapping(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    model, parts = tiny.bert(), {"train_dataset": ROWS}
    if way == "optimizers":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        parts["optimizers"] = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 2)
    elif way == "optimizer class":
        parts["optimizer_cls_and_kwargs"] = torch.optim.SGD, {"lr": 0.2}
    elif way == "callback":
        parts["callbacks"] = [Swapping]
    settings = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 2}
    kind = Doubling if way == "training_step" else Trainer
    trainer = tiny.trainer(folder, model, kind, parts, learning_rate=0.1, **settings)
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("way", ["optimizers", "optimizer class", "training_step", "callback"])
def test_a_users_optimiser_or_training_step(tmp_path, way):
    model = tiny.bert()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(2):
        optimizer.zero_grad()
        model(**PadCollator(0)(ROWS)).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "plain")
    spawn(2, train_by_sgd, tmp_path / "out", way).ok()
    assert weight_gap(tmp_path / "out", tmp_path / "plain") < 1e-5


def train_twice(folder, with_init):
    args = TrainingArguments(folder, max_steps=3, learning_rate=0.01, overwrite_output_dir=True)
    model = {"model_init": lambda: tiny.bert()} if with_init else {"model": tiny.bert()}
    trainer = Trainer(args=args, data_collator=PadCollator(0), train_dataset=ROWS, **model)
    return [trainer.train().training_loss for _ in range(2)], trainer.model.classifier.weight.tolist()


def test_model_init_starts_each_training_anew_and_a_given_model_goes_on(tmp_path):
    anew, again = (spawn(2, train_twice, tmp_path / str(way), way).ok().values for way in (True, False))
    assert anew[0] == anew[1] and again[0] == again[1]
    assert anew[0][0][0] == anew[0][0][1] == again[0][0][0] > again[0][0][1]


def count_layer_calls(folder, checkpointing):
    calls = []
    trainer = tiny.trainer(
        folder, trainer={"train_dataset": ROWS[:1]}, max_steps=1, gradient_checkpointing=checkpointing
    )
    trainer.model.bert.encoder.layer[0].attention.register_forward_pre_hook(
        lambda module, _: calls.append(module.training)
    )
    trainer.train()
    return sum(calls)


def test_gradient_checkpointing_runs_a_layer_again(tmp_path):
    assert [alone(count_layer_calls, tmp_path / str(on), on) for on in (False, True)] == [1, 2]


def train_with_noise(folder, alpha):
    parts = {"train_dataset": ROWS}
    trainer = tiny.trainer(folder, trainer=parts, max_steps=1, learning_rate=0, neftune_noise_alpha=alpha)
    loss = trainer.train().training_loss
    return loss, trainer.model.train()(**PadCollator(0)(ROWS)).loss.item()


def test_neftune_adds_noise_only_while_training(tmp_path):
    noisy, after = alone(train_with_noise, tmp_path / "noisy", 20)
    plain, _ = alone(train_with_noise, tmp_path / "plain", None)
    assert after == pytest.approx(plain, abs=1e-6) and abs(noisy - plain) > 1e-4


def train_with_liger(folder):
    # Liger's kernels need a GPU, so a stand-in for its package notes what it is asked to do.
    asked, kernels = [], types.ModuleType("liger_kernel.transformers")
    kernels._apply_liger_kernel_to_instance = lambda model, **options: asked.append((model, options))
    sys.modules |= {"liger_kernel": types.ModuleType("liger_kernel"), kernels.__name__: kernels}
    sys.modules["transformers.integrations.liger"].is_liger_kernel_available = lambda: True
    liger = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    trainer = tiny.trainer(folder, trainer={"train_dataset": ROWS}, max_steps=1, **liger)
    trainer.train()
    return asked == [(trainer.model, {"rope": False})]


def test_liger_is_given_the_model_and_its_config(tmp_path):
    assert alone(train_with_liger, tmp_path)


def train_on_a_plateau(folder):
    parts = {"train_dataset": ROWS, "eval_dataset": ROWS, "compute_metrics": lambda _: {"error": 1.0}}
    settings = {
        **{"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
        **{"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1, "metric_for_best_model": "error"},
    }
    trainer = tiny.trainer(
        folder, trainer=parts, max_steps=4, learning_rate=1, eval_on_start=True, **settings
    )
    trainer.train()
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def test_a_plateau_scheduler_follows_the_metric(tmp_path):
    assert alone(train_on_a_plateau, tmp_path) == pytest.approx([1, 1, 0.1, 0.01])


def train_with_a_scaler(folder, steps, resume):
    trainer = tiny.trainer(folder, trainer={"train_dataset": ROWS}, max_steps=steps, optim="sgd")
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
    trainer.train(resume)
    return trainer.accelerator.scaler.get_scale()


def test_the_loss_scale_is_resumed(tmp_path):
    assert alone(train_with_a_scaler, tmp_path, 2, None) == 16
    assert alone(train_with_a_scaler, tmp_path, 3, True) == 32


def report_elsewhere(folder):
    diary = []
    transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK["wandb"] = recorder(diary)
    settings = {"report_to": ["wandb"], "logging_steps": 1, "skip_memory_metrics": False}
    trainer = tiny.trainer(folder, trainer={"train_dataset": ROWS}, max_steps=2, **settings)
    trainer.save_metrics("train", trainer.train().metrics)
    return [step for event, step in diary if event == "on_log"]


def test_other_integrations_and_memory_metrics(tmp_path):
    assert alone(report_elsewhere, tmp_path) == [1, 2, 2]
    assert not (tmp_path / "runs").exists()
    assert "train_mem_cpu_peaked_delta" in read(tmp_path / "train_results.json")


class WatchedHistory(list):
    reads = 0

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()

    def __reversed__(self):
        for entry in super().__reversed__():
            self.reads += 1
            yield entry


def count_history_reads(folder, length):
    trainer = tiny.trainer(folder)
    trainer.state.log_history = WatchedHistory({"loss": 1.0, "step": step} for step in range(length))
    trainer.state.global_step = length
    trainer.log({"loss": 1.0})
    return trainer.state.log_history.reads


def test_a_log_costs_the_same_late_in_a_run(tmp_path):
    assert alone(count_history_reads, tmp_path, 100_000) == alone(count_history_reads, tmp_path, 10)


class OwnRows:
    def __len__(self):
        return 40

    def __getitem__(self, number):
        return ROWS[number % len(ROWS)]


def note_post_processed_kinds(folder, kind):
    kinds = []

    class Mine(Trainer):
        def post_process(self, dataset, predictions, labels):
            kinds.append(type(dataset))
            assert len(list(dataset) if kind is tiny.Stream else dataset) == len(predictions)
            return predictions, labels

    rows = {OwnRows: OwnRows(), tiny.Stream: tiny.Stream(ROWS * 5), list: ROWS * 5}[kind]
    parts = {"train_dataset": ROWS, "eval_dataset": rows, "compute_metrics": tiny.accuracy}
    best = {"eval_strategy": "epoch", "metric_for_best_model": "accuracy", "num_train_epochs": 1}
    tiny.trainer(folder, kind=Mine, trainer=parts, **best).train()
    return kinds


@pytest.mark.parametrize("kind", [OwnRows, tiny.Stream, list])
def test_the_best_metric_check_hands_post_process_the_users_kind_of_data(tmp_path, kind):
    assert alone(note_post_processed_kinds, tmp_path, kind) == [kind, kind]


def train_with_a_fractional_divisor(folder):
    class Weighted(Trainer):
        classes = torch.tensor([0.1, 0.3])

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return torch.nn.functional.cross_entropy(model(**inputs).logits, inputs["labels"], self.classes)

        def count_targets(self, inputs):
            return self.classes[inputs["labels"]].sum()

    rows = 8 // int(os.getenv("WORLD_SIZE", "1"))
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "per_device_train_batch_size": rows}
    trainer = tiny.trainer(folder, kind=Weighted, trainer={"train_dataset": ROWS}, **settings)
    trainer.train()
    trainer.save_model()


def test_a_divisor_may_be_a_sum_of_weights(tmp_path):
    for ranks in (1, 2):
        spawn(ranks, train_with_a_fractional_divisor, tmp_path / str(ranks)).ok()
    assert weight_gap(tmp_path / "1", tmp_path / "2") < 1e-6
