"""The flags that all scripts take."""

from dataclasses import dataclass

from .errors import UserError
from .roles import BY_METRIC, check_ranges, flag, location, setting


@dataclass
class ModelArguments:
    model_name_or_path: str | None = flag(None, "A model or a LoRA adapter.", per_node=True)
    config_name: str | None = location(None, "The config, if not the model's own.")
    tokenizer_name: str | None = location(None, "The tokenizer, if not the model's own.")
    use_fast_tokenizer: bool = flag(True, "Prefer the Rust tokenizer where a model has two.", saved=True)
    cache_dir: str | None = location(None, "Where downloads and preprocessed data are kept.")
    model_revision: str = location("main", "A branch, tag or commit of the model.")
    token: str | None = location(None, "For downloads and uploads. It is never saved.", secret=True)
    trust_remote_code: bool = setting(False, "Run the code that a model on the hub ships with.")
    allow_random_head: bool = setting(False, "Score a model whose head is untrained, as a baseline.")
    drop_unused_weights: bool = setting(False, "Load a checkpoint although the model leaves tensors out.")
    attn_implementation: str | None = setting(
        None, "transformers' own: eager, sdpa, flash_attention_2 and more."
    )
    load_in_4bit: bool = flag(False, "Keep the frozen base in 4 bits, as QLoRA does.", saved=True)
    use_peft: bool = flag(False, "Train a LoRA adapter and the task head, and freeze the rest.")
    lora_r: int = flag(16, "The adapter's rank.", decides="use_peft")
    lora_alpha: int = flag(32, "The adapter's scale is lora_alpha / lora_r.", decides="use_peft")
    lora_dropout: float = flag(0.05, "Dropout on the adapter's input.", decides="use_peft")
    lora_target_modules: list[str] | None = flag(None, "Layers to adapt, if not all.", decides="use_peft")


@dataclass
class DataArguments:
    train_file: str | None = location(None, "Files or globs to train on: CSV, JSON and more.", nargs="+")
    validation_file: str | None = location(None, "Files or globs to evaluate on, each on its own.", nargs="+")
    test_file: str | None = location(None, "Files or globs to predict on. They need no labels.", nargs="+")
    dataset_name: str | None = location(None, "A data set on the hub, or a data set folder.")
    dataset_config_name: str | None = flag(None, "Its configuration.")
    dataset_revision: str | None = setting(None, "Its branch, tag or commit on the hub.")
    train_split_name: str | None = flag(None, "Its split to train on, if not `train`.")
    validation_split_name: str | None = flag(None, "Its split to evaluate on.", decides=BY_METRIC)
    test_split_name: str | None = setting(None, "Its split to predict on, if not `test`.")
    max_train_samples: int | None = flag(None, "Train on the first N rows only.", least=1)
    max_eval_samples: int | None = flag(None, "Score N rows only.", decides=BY_METRIC, least=1)
    max_predict_samples: int | None = setting(None, "Predict on the first N rows only.", least=1)
    encoding: str = flag("utf-8", "The text encoding of the files, such as cp1252 or utf-16.")
    delimiter: str | None = flag(None, "What separates cells, if not a comma, semicolon, tab or bar.")
    quotechar: str | None = flag(None, "What a table's cells are quoted with, if not \", or `none`.")
    sheet_name: str | None = flag(None, "The sheet of a workbook that has several.")
    column_names: list[str] | None = flag(None, "The columns of a CSV or TSV file that has no header.")
    skip_bad_rows: bool = flag(False, "Go on past bad rows, and report how many there were.")
    drop_rejected_rows: bool = flag(False, "Leave out the rows that an annotation tool marks as rejected.")
    ignore_marks: list[str] | None = flag(None, "Columns or message keys that only look like such marks.")
    id_column_name: str | None = setting(None, "The column that gives each prediction its `id`.")
    keep_columns: list[str] | None = setting(None, "Columns to copy into the prediction files.")
    overwrite_cache: bool = setting(False, "Preprocess again, whatever the cache holds.", per_node=True)
    preprocessing_num_workers: int | None = setting(None, "How many processes tokenise.", per_node=True)
    validation_split_percentage: float = flag(10, "With no validation data, hold out this share of the rows.")

    def __post_init__(self) -> None:
        self.files: dict[str, list[str]] = {}  # each split's paths and globs; its flag keeps the first
        for split in ("train", "validation", "test"):
            given = getattr(self, f"{split}_file")
            self.files[split] = [given] if isinstance(given, str) else list(given or ())
            setattr(self, f"{split}_file", next(iter(self.files[split]), None))
        if not 0 <= self.validation_split_percentage < 100:
            raise UserError("--validation_split_percentage must be at least 0 and below 100.")
        check_ranges(self)


@dataclass
class PaddedDataArguments(DataArguments):
    max_seq_length: int = flag(128, "Longer rows are cut, and counted.", saved=True, least=1)
    pad_to_max_length: bool = setting(False, "Pad every row to --max_seq_length. It is slower.")


@dataclass
class MetricArguments:
    metric: list[str] | None = location(None, "More metrics: `evaluate` modules, by name or by path.")


def split_commas(words: list[str] | None) -> list[str] | None:
    """Both `--flag a,b` and `--flag a b` give two names."""
    if words is None or len(words) > 1:
        return words and [word.strip().removesuffix(",") for word in words]
    return [name.strip() for name in words[0].split(",")]
