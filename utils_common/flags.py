"""The flags that all three scripts take."""

from dataclasses import dataclass, field

from .arguments import flag
from .errors import UserError

COUNTS = (
    "max_train_samples",
    "max_eval_samples",
    "max_predict_samples",
    "max_seq_length",
    "max_answer_length",
    "max_new_tokens",
)


@dataclass
class ModelArguments:
    model_name_or_path: str | None = flag(
        None, "A model on the hub, a model folder or a LoRA adapter folder."
    )
    config_name: str | None = flag(None, "The config, if not the model's own.")
    tokenizer_name: str | None = flag(None, "The tokenizer, if not the model's own.")
    use_fast_tokenizer: bool = flag(True, "Prefer the Rust tokenizer where a model has two.")
    cache_dir: str | None = flag(None, "Where downloads and preprocessed data are kept.")
    model_revision: str = flag("main", "A branch, tag or commit of the model.")
    token: str | None = field(
        default=None, repr=False, metadata={"help": "For downloads and uploads. It is never saved."}
    )
    trust_remote_code: bool = flag(False, "Run the code that a model on the hub ships with.")
    allow_random_head: bool = flag(False, "Score a model whose head is untrained, as a baseline.")
    use_peft: bool = flag(False, "Train a LoRA adapter and the task head, and freeze the rest.")
    lora_r: int = flag(16, "The adapter's rank.")
    lora_alpha: int = flag(32, "The adapter's scale is lora_alpha / lora_r.")
    lora_dropout: float = flag(0.05, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = flag(None, "Layers to adapt. The default is all linear ones.")


@dataclass
class DataArguments:
    dataset_name: str | None = flag(None, "A data set on the hub, or a data set folder.")
    dataset_config_name: str | None = flag(None, "Its configuration.")
    dataset_revision: str | None = flag(None, "Its branch, tag or commit on the hub.")
    train_split_name: str | None = flag(None, "Its split to train on, if not `train`.")
    validation_split_name: str | None = flag(None, "Its split to evaluate on, if not `validation`.")
    train_file: str | None = flag(
        None, "CSV, TSV, XLSX, JSON, JSON Lines or Parquet; text files may be gzipped."
    )
    validation_file: str | None = flag(None, "The file to evaluate on, or several.", nargs="+")
    test_split_name: str | None = flag(None, "Its split to predict on, if not `test`.")
    test_file: str | None = flag(None, "The file to predict on. It needs no labels.")
    max_train_samples: int | None = flag(None, "Train on the first N rows only.")
    max_eval_samples: int | None = flag(None, "Evaluate on the first N rows only.")
    max_predict_samples: int | None = flag(None, "Predict on the first N rows only.")
    encoding: str = flag("utf-8", "The text encoding of the files, such as cp1252 or utf-16.")
    delimiter: str | None = flag(None, "What separates cells, if not a comma, semicolon, tab or bar.")
    quotechar: str | None = flag(None, "What a table's cells are quoted with, if not \", or `none`.")
    sheet_name: str | None = flag(None, "The sheet of a workbook that has several.")
    column_names: list[str] | None = flag(None, "The columns of a CSV or TSV file that has no header.")
    skip_bad_rows: bool = flag(False, "Go on past bad rows, and report how many there were.")
    overwrite_cache: bool = flag(False, "Preprocess again, even if the cache is up to date.")
    preprocessing_num_workers: int | None = flag(None, "How many processes tokenise.")
    validation_split_percentage: float = flag(10, "With no validation data, hold out this share of the rows.")

    def __post_init__(self) -> None:
        given = self.validation_file
        self.validation_files = [given] if isinstance(given, str) else list(given or ())
        self.validation_file = next(iter(self.validation_files), None)
        if not 0 <= self.validation_split_percentage < 100:
            raise UserError("--validation_split_percentage must be at least 0 and below 100.")
        for name in COUNTS:
            if (value := getattr(self, name, None)) is not None and value < 1:
                raise UserError(f"--{name} must be at least 1.")


@dataclass
class PaddedDataArguments(DataArguments):
    pad_to_max_length: bool = flag(False, "Pad every row to --max_seq_length. It is slower.")


@dataclass
class MetricArguments:
    metric: list[str] | None = flag(None, "More metrics: `evaluate` modules, by name or by path.")


def split_commas(words: list[str] | None) -> list[str] | None:
    """Both `--flag a,b` and `--flag a b` give two names."""
    if words is None or len(words) > 1:
        return words and [word.strip().removesuffix(",") for word in words]
    return [name.strip() for name in words[0].split(",")]
