"""The memory of one training step and the saves after it, in bytes for each weight of a random Llama."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from .launches import WORDS, write_inputs

SCRIPT = Path(__file__).parents[1] / "examples/run_clm.py"
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 2, 2, 256),
    "0.45B": (1536, 4096, 14, 12, 4, 32_000),
    "8B": (4096, 14_336, 32, 32, 8, 128_256),
}
LORA = "--use_peft --bf16"
RUNS = {  # the flags, the ranks and the target
    "lora": (LORA, 1, 2.5),
    "4bit": (f"{LORA} --load_in_4bit", 1, 1.2),
    "merge": (f"{LORA} --merge_adapter --save_dtype bfloat16", 1, 3.5),
    "lora-fsdp": (f"{LORA} --fsdp", 4, 1.3),
    "fsdp": ("--fsdp", 4, 7),
}


def write_model(folder: Path, shape: str, tokens: int) -> int:
    """Save a model in bfloat16, and rows of so many tokens. Returns its number of weights."""
    write_inputs("clm", folder)
    config = transformers.LlamaConfig(**dict(zip(SIZES, SHAPES[shape], strict=True)))  # type: ignore[arg-type]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = (torch.randn(1 << 20) / 50).bfloat16()  # drawing each weight would take minutes
    made = {
        name: noise.repeat(1 + one.numel() // len(noise))[: one.numel()].view(one.shape)
        for name, one in model.state_dict().items()
    }
    model.save_pretrained(
        folder / "model",
        state_dict={name: one.fill_(1) if one.ndim == 1 else one for name, one in made.items()},
    )
    text = " ".join((WORDS * tokens)[: tokens - 2])
    (folder / "rows.jsonl").write_text((json.dumps({"prompt": "w1", "completion": f" {text}"}) + "\n") * 4)
    return model.num_parameters()


def peak_bytes(folder: Path, flags: str, ranks: int) -> int:
    """The highest `RssAnon` of a run's processes. Mapped files do not count, as the system can drop them."""
    launcher = f"-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node {ranks}" * (
        ranks > 1
    )
    command = (
        f"{SCRIPT} --model_name_or_path model --train_file rows.jsonl --validation_split_percentage 0 "
        f"--do_train --max_steps 1 --per_device_train_batch_size 1 --output_dir out --overwrite_output_dir "
        f"--use_cpu {flags}"
    )
    with (folder / "log").open("w") as log:
        job = psutil.Popen(
            [sys.executable, *launcher.split(), *command.split()],
            cwd=folder,
            stderr=log,
            stdout=subprocess.DEVNULL,
        )
        peak = 0
        while job.poll() is None:
            with suppress(psutil.Error, OSError):
                for process in (job, *job.children()):
                    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                    peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.02)
    if job.returncode:
        sys.exit((folder / "log").read_text())
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--shape", choices=SHAPES, default="0.45B")
    parser.add_argument("--tokens", type=int, default=8, help="in the one row of each rank")
    options, missed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_model(Path(small), "tiny", options.tokens)
        count = write_model(Path(large), options.shape, options.tokens)
        print(f"{count:,} weights\n\n| flags | ranks | peak MB | bytes a weight | target |\n{'|---' * 5}|")
        for flags, ranks, target in map(RUNS.__getitem__, options.runs):
            least, peak = (peak_bytes(Path(folder), flags, ranks) for folder in (small, large))
            print(
                f"| `{flags}` | {ranks} | {peak / 2**20:,.0f} | {(peak - least) / count:.2f} | {target} |",
                flush=True,
            )
            missed += [flags] * (peak - least > target * count)
    if missed:
        sys.exit(f"Too much memory with {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
