"""The short --help. It imports nothing that is slow, so a script can answer before torch is loaded."""

import sys
from pathlib import Path

USAGE = "%(prog)s [SETTINGS.json | SETTINGS.yaml] [--flag value ...]"
COMMON_FLAGS = """\
Most runs need only these:
  --model_name_or_path NAME        a model or a LoRA adapter: a folder, or a name on the Hub
  --train_file FILE ...            files or globs to train on: CSV, JSON, text and more
  --validation_file FILE ...       to evaluate on; without it, training rows are held out
  --test_file FILE ...             to predict on; they need no labels
  --dataset_name NAME              a data set on the Hub, in place of files
  --do_train --do_eval --do_predict
                                   what to do
  --output_dir FOLDER              the same command resumes a run that is unfinished there
  --overwrite_output_dir           replace the run that it holds
  --dry_run                        check the data, and try one step, one batch and one save
  --max_train_samples N, --max_eval_samples N
                                   take only so many rows
  --learning_rate RATE             5e-5 unless you give one
  --num_train_epochs N             3 unless you give a number
  --per_device_train_batch_size N  8 unless you give a number
  --gradient_accumulation_steps N  so many batches make a step
  --eval_strategy epoch            also evaluate after each epoch
  --bf16                           mixed precision
  --use_peft                       train a LoRA adapter, and not the whole model"""


def exit_on_help(doc: str | None) -> None:
    """Answer a bare --help. `--help all` is left to the parser, which knows every flag."""
    if sys.argv[-1] in ("-h", "--help"):
        usage = USAGE % {"prog": Path(sys.argv[0]).name}
        more = "`--help all` lists every flag, this script's own among them."
        print(f"usage: {usage}", (doc or "").strip(), COMMON_FLAGS, more, sep="\n\n")
        sys.exit()
