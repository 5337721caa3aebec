"""What is measured, and the form of a measurement."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
GPT2 = "distilbert/distilgpt2"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BANKING = "chat/banking_intents.jsonl"  # each row has the same long system prompt


@dataclass(frozen=True)
class Job:
    task: str
    model: str
    file: str
    rows: int  # sentences, questions or blocks
    batch: int  # for training; evaluation is at each side's default, which for stock is 8
    length: int
    trains: bool = False
    baselines: tuple[str, ...] = ("stock", "tuned")
    trl_accumulation: int = 1  # or a whole step would not fit into 24 GB beside the other sides

    @property
    def is_chat(self) -> bool:
        return "trl" in self.baselines


JOBS = {
    "sst2-eval": Job("glue", SST2, "glue/SST-2/dev.tsv", 872, 8, 128),
    "squad-eval": Job("qa", SQUAD, "squad/dev-v1.1.json", 128, 8, 384),
    "sst2-train": Job("glue", SST2, "glue/SST-2/train.tsv", 1024, 32, 128, trains=True, baselines=("tuned",)),
    "squad-train": Job(
        "qa", SQUAD, "squad/train-v1.1.slice.json", 72, 12, 384, trains=True, baselines=("tuned",)
    ),
    # Blocks have no padding to tune.
    "clm-eval": Job("clm", GPT2, "wikitext2/test.txt", 20, 8, 1024, baselines=("stock",)),
    "clm-train": Job("clm", GPT2, "wikitext2/test.txt", 12, 2, 512, trains=True, baselines=("stock",)),
    "chat-eval": Job("clm", INSTRUCT, "gsm8k/test.jsonl", 48, 8, 1024, baselines=("trl",)),
    "chat-lora": Job(
        "clm",
        INSTRUCT,
        "gsm8k/train.head2000.jsonl",
        32,
        8,
        1024,
        trains=True,
        baselines=("trl",),
        trl_accumulation=2,
    ),
    "banking-eval": Job("clm", INSTRUCT, BANKING, 24, 8, 1024, baselines=("trl",)),
    "banking-lora": Job(
        "clm", INSTRUCT, BANKING, 16, 8, 1024, trains=True, baselines=("trl",), trl_accumulation=4
    ),
}


@dataclass(frozen=True)
class Run:
    """One side's go at one job."""

    job: Job
    file: Path  # the sampled rows
    folder: Path
    bf16: bool
    dropout: bool = True
    checkout: Path | None = None  # of another version

    def settings(self) -> dict[str, Any]:
        """The training arguments of all sides. In file order, each step holds the same rows."""
        return {
            "output_dir": str(self.folder),
            "per_device_train_batch_size": self.job.batch,
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "logging_steps": 500 if self.dropout else 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "bf16": self.bf16,
        }
