"""A seeded sample from all over a real file, so that a short run has the whole file's mix of lengths."""

import json
import random
from pathlib import Path

from transformers import AutoTokenizer

from .jobs import BANKING, Job


def write_sample(job: Job, data: Path, scale: float, folder: Path) -> Path:
    text, count = (data / job.file).read_text(encoding="utf-8"), round(job.rows * scale)
    if job.task == "clm" and not job.is_chat:  # as much text as fills that many blocks
        encoded = AutoTokenizer.from_pretrained(job.model)(text, return_offsets_mapping=True, verbose=False)
        offsets = encoded["offset_mapping"][: count * job.length]
        (folder / "sample.txt").write_text(text[: offsets[-1][1]], encoding="utf-8")
        return folder / "sample.txt"
    rows: list[dict]
    if job.file == BANKING:
        talks = (json.loads(line)["messages"] for line in text.splitlines())
        rows = [{"prompt": talk[:-1], "completion": talk[-1:]} for talk in talks]
    elif job.is_chat:
        rows = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in map(json.loads, text.splitlines())
        ]
    elif job.task == "glue":
        lines = (line.split("\t") for line in text.splitlines()[1:])
        rows = [{"text": sentence.strip(), "label": int(label)} for sentence, label in lines]
    else:
        paragraphs = [
            paragraph for article in json.loads(text)["data"] for paragraph in article["paragraphs"]
        ]
        rows = [
            {
                "id": qa["id"],
                "question": qa["question"].strip(),
                "context": paragraph["context"],
                "answers": qa["answers"],
            }
            for paragraph in paragraphs
            for qa in paragraph["qas"]
        ]
    chosen = random.Random(0).sample(rows, min(count, len(rows)))
    (folder / "sample.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chosen), encoding="utf-8")
    return folder / "sample.jsonl"
