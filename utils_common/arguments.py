"""transformers.TrainingArguments with safe defaults, and a refusal for each mode that is not safe."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from . import devices, private
from .console import log
from .directions import lower_is_better
from .distributed import placement, ranks
from .errors import UserError
from .roles import Role, check_ranges, flag, setting

# Each of these would be ignored, or would make the result depend on the launch.
REFUSED = {
    "batch_eval_metrics": "each rank sees only its own batches. Shrink each batch's output with "
    "preprocess_logits_for_metrics or prediction_step instead",
    "auto_find_batch_size": "it changes the global batch, and only on the rank that ran out of memory. "
    "Lower --per_device_train_batch_size and raise --gradient_accumulation_steps instead",
    "ignore_data_skip": "a resumed run would train on some rows twice",
    "deepspeed": "its checkpoints cannot be resumed exactly here. Use --fsdp to shard a model",
    "parallelism_config": "with tensor or context parallelism ranks share rows, and scores would be wrong",
}


def require_same_settings(settings: Mapping[str, object], roles: Mapping[str, Role]) -> None:
    shared = {f"--{name}": str(value) for name, value in settings.items() if not roles[name].per_node}
    ranks.require_agreement(shared, "settings", "Give every node the same command.")


@dataclass
class Provenance:
    """Where a run came from, for its record. `parse_flags` and the readers fill it in."""

    settings: dict[str, object] = field(default_factory=dict)  # every flag, but no token
    task: dict[str, object] = field(default_factory=dict)  # the script's flags that decide the model
    given: set[str] = field(default_factory=set)  # the flags that the user has set
    taken: set[str] = field(default_factory=set)  # those that come from the model's folder
    saved: dict[str, object] = field(default_factory=dict)  # those that are saved with the model
    measuring: dict[str, object] = field(default_factory=dict)  # those that decide what a score measures
    reading: dict[str, object] = field(default_factory=dict)  # all that may be saved with it, as they are
    data: dict[str, str] = field(default_factory=dict)  # each split's digest
    overlap: dict[str, int] = field(default_factory=dict)  # each validation set's rows that are trained on
    columns: list[str] = field(default_factory=list)  # of a row to predict on, for the card
    held_out: list[str] = field(default_factory=list)  # the ids of the rows taken from the training data


@dataclass(repr=False)
class TrainingArguments(transformers.TrainingArguments):
    report_to: None | str | list[str] = setting("tensorboard", "Where to log.", nargs="+", per_node=True)
    restore_callback_states_from_checkpoint: bool = setting(True, "Resume callbacks, such as early stopping.")
    per_device_eval_batch_size: int = setting(None, "Rows in a batch: 8, or more if they are short.", least=1)
    overwrite_output_dir: bool = setting(False, "Replace the run that --output_dir holds.")
    early_stopping_patience: int | None = flag(None, "Stop after this many evaluations with no new best.")
    sigterm_timeout: float = setting(25.0, "Seconds to save a checkpoint after SIGTERM. torchrun allows 30.")
    merge_adapter: bool = setting(False, "Also save a LoRA model, merged into its base, in merged/.")
    pure_bf16: bool = flag(
        False, "Train in bfloat16, at half the memory. Updates under 0.2%% of a weight are lost."
    )
    save_dtype: str | None = setting(
        None, "The final model's type.", choices=["float32", "bfloat16", "float16"]
    )
    check_saved_model: bool = setting(True, "Load the saved model again, and fail if it answers otherwise.")
    use_kernels: bool = setting(False, "Download fused kernels from the Hub, and run the model on them.")
    dry_run: bool = setting(False, "Check the data, and try one step, one batch and one save.")

    def __post_init__(self) -> None:
        self._set_safe_defaults()
        self._refuse_unsafe_modes()
        ranks.join(self.ddp_backend or ("gloo" if self.use_cpu else None), self.ddp_timeout)
        if ranks.launched() and not self.use_cpu:
            placement.check_gpus(self.shards_model)
        super().__post_init__()
        if self.n_gpu > 1:  # that would mean DataParallel
            log.warning(f"Using one of {self.n_gpu} GPUs. Launch with torchrun to use them all.")
            private.use_one_gpu(self)
        self._refuse_unsafe_combinations()
        devices.configure(self.device, self.tf32)
        self.provenance = Provenance()

    @property
    def output_path(self) -> Path:
        return Path(str(self.output_dir))

    @property
    def shards_model(self) -> bool:
        return bool(self.fsdp) or os.getenv("ACCELERATE_USE_FSDP") == "true"

    @property
    def type_to_save(self) -> torch.dtype | None:
        return getattr(torch, self.save_dtype) if self.save_dtype else None

    @property
    def device(self) -> torch.device:
        # accelerate numbers a CPU too. No tensor is ever on `cpu:0`, so each move there would make a copy.
        return torch.device("cpu") if devices.is_cpu(device := super().device) else device

    @property
    def seed_for_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def global_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks.world_size()

    def try_scheduler(self) -> None:
        """Make a scheduler, so that a fault in its arguments shows before any data is read."""
        optimizer = torch.optim.SGD([torch.zeros(1)], self.learning_rate)
        name = transformers.SchedulerType(self.lr_scheduler_type)
        own = copy.deepcopy(self.lr_scheduler_kwargs)
        try:
            transformers.get_scheduler(name, optimizer, 1, 10**9, own)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise UserError(
                f"--lr_scheduler_type {name.value}: {str(error).rstrip('.')}. Its arguments go in "
                """--lr_scheduler_kwargs, as JSON such as '{"min_lr": 1e-6}'."""
            ) from None

    def __getstate__(self) -> dict[str, object]:
        # These arguments are pickled into training_args.bin, which people share with the model.
        return self.__dict__ | {"hub_token": None, "provenance": vars(self.provenance) | {"held_out": []}}

    def __setstate__(self, state: dict) -> None:
        self.__dict__ |= state | {"provenance": Provenance(**state["provenance"])}

    def _set_safe_defaults(self) -> None:
        self.bf16: bool = self.bf16 or self.pure_bf16
        self.eval_batches_grow = self.per_device_eval_batch_size is None
        if self.eval_batches_grow:
            self.per_device_eval_batch_size = 8
        told = os.getenv("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        self.use_cpu: bool = self.use_cpu or told or placement.must_use_cpu()
        if self.greater_is_better is None and self.metric_for_best_model:
            self.greater_is_better: bool | None = not lower_is_better(self.metric_for_best_model)
        if os.getenv("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no" and not self.torch_compile_backend:
            self.torch_compile_backend: str | None = os.environ["ACCELERATE_DYNAMO_BACKEND"].lower()
            self.torch_compile_mode: str | None = os.getenv("ACCELERATE_DYNAMO_MODE")
        compiles = self.torch_compile or self.torch_compile_mode or self.torch_compile_backend
        if self.tf32 is None and compiles:
            self.tf32: bool | None = False  # compiling would switch it on, and change the scores
        self.enable_jit_checkpoint = False  # the Trainer always saves on SIGTERM, on all ranks at once

    def _refuse_unsafe_modes(self) -> None:
        for name, reason in REFUSED.items():
            if getattr(self, name):
                raise UserError(f"--{name} is not supported: {reason}.")
        for name in ("deepspeed", "parallelism_config"):
            if os.getenv(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
                raise UserError(f"The accelerate config asks for {name}, but {REFUSED[name]}.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise UserError(
                f"--train_sampling_strategy {self.train_sampling_strategy} is not supported: a step's rows "
                "would depend on the launch. Each step is already split by length; use random or sequential."
            )
        if not self.eval_do_concat_batches or "loss" in self.include_for_metrics:
            raise UserError(
                "--eval_do_concat_batches False and --include_for_metrics loss are not supported: they give "
                "one value a batch, and batches are sorted by length. Return rows from prediction_step."
            )
        check_ranges(self)

    def _refuse_unsafe_combinations(self) -> None:
        if self.fsdp and ranks.world_size() == 1:
            raise UserError("--fsdp shards a model over several processes. Launch with torchrun, or drop it.")
        if self.fsdp and self.use_cpu and devices.gpu().is_available():
            raise UserError("--fsdp would use the GPUs in spite of --use_cpu. Set CUDA_VISIBLE_DEVICES=.")
        from_launcher = os.getenv("FSDP_VERSION", "1") if os.getenv("ACCELERATE_USE_FSDP") == "true" else 2
        asked = self.fsdp_config.get("version", 2) if isinstance(self.fsdp_config, dict) else 2
        if int(asked if self.fsdp else from_launcher) != 2:
            raise UserError("FSDP version 1 is not supported. Set the version to 2 in the FSDP config.")
        if getattr(self.accelerator_config, "split_batches", False):
            raise UserError("split_batches is not supported: --per_device_train_batch_size is for one rank.")
        follows_a_metric = self.eval_strategy != "no" and self.metric_for_best_model
        if self.early_stopping_patience is not None and not follows_a_metric:
            raise UserError("--early_stopping_patience needs --metric_for_best_model and --eval_strategy.")
        if self.mixed_precision == "fp16" and devices.is_cpu(self.device):
            raise UserError("--fp16 needs a GPU, and would be ignored on the CPU. Use --bf16 there.")
