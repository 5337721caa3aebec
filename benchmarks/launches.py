"""Launches and waits, which bound a small model's speed: on the pretend GPU, beside the stock Trainer's."""

import json
import random
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import tokenizers
import transformers

from tools import pretend_gpu

from .measure import trainer_of
from .workers import in_new_processes

WORDS = [f"w{number}" for number in range(200)]
SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 4}
ROWS, BATCH = 32, 8
MOST_LAUNCHES, MOST_WAITS = 1.05, 1  # as a multiple of the Trainer's; and in one step or batch


class Case(NamedTuple):
    script: str
    trains: bool


CASES = {
    "a classifier's step": Case("glue", True),
    "a classifier's evaluation batch": Case("glue", False),
    "a chat step": Case("clm", True),
    "a chat evaluation batch": Case("clm", False),
}


def write_inputs(script: str, folder: Path) -> None:
    """A narrow random model, and rows of many lengths. Widths do not change what is launched."""
    vocabulary = {word: number for number, word in enumerate(["<end>", "<pad>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special: dict[str, Any] = {"eos_token": "<end>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        folder / "model"
    )
    settings: dict[str, Any] = SIZE | {"vocab_size": len(vocabulary), "pad_token_id": 1}
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randrange(5, 60))) for _ in range(2 * ROWS)]
    if script == "glue":
        model: Any = transformers.BertForSequenceClassification(transformers.BertConfig(**settings))
        rows = [{"text": text, "label": number % 2} for number, text in enumerate(texts[:ROWS])]
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **settings))
        rows = [{"prompt": texts[number], "completion": f" {texts[~number]}"} for number in range(ROWS)]
    model.save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


class Meter(transformers.TrainerCallback):
    """Reads the device's counters after each step or batch."""

    def __init__(self) -> None:
        self.readings: list[tuple[int, int]] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.readings.append((pretend_gpu.USAGE.launches.total(), pretend_gpu.USAGE.waits.total()))

    on_prediction_step = on_step_end

    def usual(self) -> list[float]:
        return [median(b - a for a, b in pairwise(counts)) for counts in zip(*self.readings, strict=True)]


def _stock_trainer(ours: Any, settings: dict[str, Any], folder: Path) -> transformers.Trainer:
    """The same model and tokens. Of a language model's logits it keeps the argmax, as the examples do."""
    is_causal = ours.predicts_next_token
    model = type(ours.model).from_pretrained(folder / "model", use_kernels=False)
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in ours.eval_dataset]
    collator = transformers.DataCollatorForSeq2Seq if is_causal else transformers.DataCollatorWithPadding
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings),
        collator(ours.processing_class),
        rows,
        rows,
        compute_metrics=lambda result: {},
        preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if is_causal else None,
    )


def count(case: Case, folder: Path) -> list[list[float]]:
    """The launches and the waits of a usual step or batch: ours, and then the stock Trainer's."""
    write_inputs(case.script, folder)
    pretend_gpu.install()
    settings = {"output_dir": str(folder / "out"), "bf16": True, "save_strategy": "no", "report_to": "none"}
    settings |= {
        "num_train_epochs": 1,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
    }
    flags = dict.fromkeys(("train_file", "validation_file"), folder / "rows.jsonl")
    flags |= {"model_name_or_path": folder / "model", "cache_dir": folder / "cache"}
    ours = trainer_of(case.script, settings | flags | {"do_train": True, "do_eval": True})
    counts = []
    for trainer in (ours, _stock_trainer(ours, settings, folder)):
        trainer.add_callback(meter := Meter())
        trainer.train() if case.trains else trainer.evaluate()
        counts.append(meter.usual())
    return counts


def main() -> None:
    print(
        "| 12 layers, bf16 | everyrank: launches, waits | transformers.Trainer | ratio |\n|---|---|---|---|"
    )
    missed = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            ours, stock = in_new_processes(1, 1, Path(scratch, "log"), count, case, Path(scratch))
        cells = ["{:,.0f} and {:g}".format(*side) for side in (ours, stock)]
        print(f"| {name} | {' | '.join(cells)} | {ours[0] / stock[0]:.3f} |", flush=True)
        if ours[0] > MOST_LAUNCHES * stock[0] or ours[1] > MOST_WAITS:
            missed.append(name)
    if missed:
        sys.exit(f"Too many launches or waits in {', '.join(missed)}.")


if __name__ == "__main__":
    main()
