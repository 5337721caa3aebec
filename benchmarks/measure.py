"""One side's go at one job, in a process of its own, so that its peak memory is its own."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from utils_common import Trainer
from utils_common.devices import peak_memory_mb
from utils_common.storage.weights import core
from utils_common.training.loop import setup

from . import baselines
from .jobs import Job, Run
from .turns import Clock, Seat, now


class _Built(Exception):
    """Carries a script's Trainer out of its `main`."""


def _stop_at_job(trainer: Trainer, task: str) -> NoReturn:
    raise _Built(trainer)


def use_checkout(checkout: Path | None) -> None:
    """From here on, take the scripts and their packages from another version's checkout."""
    if checkout is not None:
        for name in [name for name in sys.modules if name.startswith(("utils_", "run_"))]:
            del sys.modules[name]
        sys.path[:0] = str(checkout.resolve()), str(checkout.resolve() / "examples")


def trainer_of(task: str, flags: Mapping[str, object]) -> Any:
    """The Trainer exactly as the task's script builds it."""
    script = importlib.import_module(f"run_{task}")
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    script.MyTrainer.job = _stop_at_job
    try:
        script.main()
    except _Built as built:
        return built.args[0]
    raise RuntimeError("The script never started its job.")


def build_everyrank(run: Run) -> Trainer:
    use_checkout(run.checkout)
    job = run.job
    flags = run.settings() | {"model_name_or_path": job.model, "validation_file": run.file}
    flags |= {"do_train": True, "train_file": run.file} if job.trains else {"do_eval": True}
    flags["block_size" if job.task == "clm" else "max_seq_length"] = job.length
    flags |= {"use_peft": True} if job.is_chat and job.trains else {}
    return trainer_of(job.task, flags)


def _weight_layers(model: transformers.PreTrainedModel) -> list[torch.nn.Module]:
    kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    return [part for part in model.base_model.modules() if isinstance(part, kinds)]


def matrix_flops(model: transformers.PreTrainedModel, lengths: list[int], targets: int, job: Job) -> float:
    """The multiplications and additions in the model's matrix products, on real tokens alone."""
    per_token = sum(part.get_parameter("weight").numel() for part in _weight_layers(model))
    head = targets * model.get_output_embeddings().weight.numel() if model.can_generate() else 0
    # Attention takes two products for each pair of tokens, of which a decoder needs half.
    per_pair = (1 if model.can_generate() else 2) * model.config.hidden_size * model.config.num_hidden_layers
    passes = 1 if not job.trains else 2 if job.is_chat else 3  # frozen weights need no gradient
    return passes * 2 * (head + sum(per_token * length + per_pair * length**2 for length in lengths))


def matmul_rate(bf16: bool) -> float:
    """The best FLOPs a second that this machine reaches on one large product."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    times = []
    for _ in range(6):
        start = now()
        torch.nn.functional.linear(matrix, matrix)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def _targets(row: dict) -> int:
    return (
        sum(row["completion_mask"])
        if "completion_mask" in row
        else sum(label >= 0 for label in row["labels"][1:])
    )


def measure(run: Run, side: str, seat: Seat) -> dict[str, Any]:
    start = now()
    trainer = build_everyrank(run) if side in ("everyrank", "earlier") else baselines.build(run, side)
    if side == "everyrank":
        setup.agree_on_model(trainer)  # checks that a run makes once, however long it is
    start_up, model = now() - start, core(trainer.model)
    dataset = trainer.train_dataset if run.job.trains else trainer.eval_dataset
    lengths = [
        sum(row["attention_mask"]) if "attention_mask" in row else len(row["input_ids"]) for row in dataset
    ]

    with torch.no_grad():  # the first pass reads the weights from disk
        model.eval()(torch.tensor([dataset[0]["input_ids"][:32]], device=model.device))
    padded: list[int] = []

    def count_positions(layer: torch.nn.Module, given: tuple) -> None:
        if layer.training == run.job.trains:  # not a probe's pass, before the first step
            padded.append(given[0][..., 0].numel())

    _weight_layers(model)[0].register_forward_pre_hook(count_positions)
    targets = sum(_targets(row) for row in dataset) if run.job.task == "clm" else 0
    trainer.add_callback(clock := Clock(seat))
    if run.job.trains:
        for part in model.modules():
            if isinstance(part, torch.nn.Dropout) and not run.dropout:
                part.p = 0.0
        trainer.train()
        scores = {"loss": trainer.state.log_history[0].get("loss")}
    else:
        clock.start()
        metrics = trainer.evaluate()
        clock.stop()
        # The stock QA loss counts padding, so only its F1 can be compared.
        names = ["f1"] if run.job.task == "qa" else ["loss"] if run.job.is_chat else ["loss", "accuracy"]
        scores = {name: metrics[f"eval_{name}"] for name in names}
    return {
        "seconds": clock.seconds,
        "start_up": start_up,
        "tokens": sum(lengths),
        "computed": sum(padded) / sum(lengths),
        "flops": matrix_flops(model, lengths, targets, run.job),
        "memory_mb": peak_memory_mb(trainer.args.device),
        "scores": scores,
    }
