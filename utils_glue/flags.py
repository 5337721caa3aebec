"""The flags of run_glue.py."""

from dataclasses import dataclass

from utils_common import UserError
from utils_common.flags import ModelArguments, PaddedDataArguments
from utils_common.roles import check_ranges, flag, location, setting

from .tasks import TASKS, GlueTask


@dataclass
class GlueModelArguments(ModelArguments):
    ignore_mismatched_sizes: bool = flag(False, "Replace a fine-tuned head with one for these labels.")


@dataclass
class GlueDataArguments(PaddedDataArguments):
    task_name: str | None = flag(None, f"A GLUE task: {', '.join(TASKS)}.")
    data_dir: str | None = location(None, "The task's original TSV folder, in place of the hub.")
    text_column_names: list[str] | None = flag(
        None, "The text's column, the two of a pair, or more to join.", saved=True
    )
    text_column_delimiter: str | None = flag(
        None, "What joins text columns. For three or more, a space.", saved=True
    )
    label_column_name: str | None = flag(
        None, "The label's column, or several 0/1 columns, as in a,b,c.", saved=True
    )
    label_separator: str | None = flag(
        None, "What separates the tags of a row that may have several.", saved=True
    )
    labels: list[str] | None = flag(None, "The labels in the order of the model's outputs, as in a,b,c.")
    do_regression: bool = flag(False, "The labels are scores, not classes.")
    top_probabilities: int = setting(20, "The most labels whose probability a prediction shows.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task_name is None and self.dataset_name in ("glue", "nyu-mll/glue"):
            self.task_name = self.dataset_config_name
        if self.task_name is not None:
            self.task_name = self.task_name.lower().replace("-", "")
            if self.task_name not in TASKS:
                raise UserError(f"--task_name must be one of {', '.join(TASKS)}.")
        elif self.data_dir is not None:
            raise UserError("--data_dir needs --task_name. For your data use --train_file or --dataset_name.")

    @property
    def task(self) -> GlueTask | None:
        return TASKS[self.task_name] if self.task_name else None


@dataclass
class WindowArguments:
    doc_stride: int | None = flag(
        None, "Read long texts in windows that share so many tokens.", saved=True, least=0
    )
    max_windows: int = flag(32, "The most windows of one text.", saved=True, least=1)

    def __post_init__(self) -> None:
        check_ranges(self)


@dataclass
class GlueTrainingArguments:
    class_weights: list[str] | None = flag(None, "`balanced`, or a weight for each label, as in 1,9.")
    weight_column_name: str | None = flag(None, "The column with each training row's weight.")
    tune_thresholds: bool = setting(False, "For tags, pick each one's threshold on the validation data.")
