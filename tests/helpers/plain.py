"""A few rows for each script, and their loss and training one unpadded row at a time, with no Trainer."""

import json

import torch
import transformers
from torch.nn.functional import cross_entropy

from .zoo import HEADS

BLOCK, RATE = 24, 0.05
TEXTS = [
    "a real joy",
    "the worst soup that I have tried in all my years, and the bread was stale and cold as well, so we left",
    "works beautifully",
    "it was awful from the start to the end",
    "five stars",
    "a nasty surprise, as the kettle broke on the first day and the shop did not answer",
    "a real joy to use",
]
# Two steps, each on all the rows.
STEPS = (
    f"--do_train --max_steps 2 --optim sgd --learning_rate {RATE} --lr_scheduler_type constant "
    "--max_grad_norm 0 --per_device_train_batch_size 8 --save_strategy no"
)


def write_data(path, task, texts=TEXTS):
    """Returns the flags that name it."""
    rows = [
        {"text": text, "label": ("positive", "negative")[number % 2]} for number, text in enumerate(texts)
    ]
    if task == "qa":
        rows = [{"question": "what", "context": text, "answer": text.split()[1]} for text in texts]
    path.write_text("\n".join(map(json.dumps, rows)))
    extra = {"qa": "--max_seq_length 120 --doc_stride 8", "clm": f"--block_size {BLOCK}"}.get(task, "")
    return f"--train_file {path} --validation_file {path} {extra}"


def load(folder, task):
    return HEADS[task].from_pretrained(folder).eval()


def _run(model, **inputs):
    if hasattr(model.base_model, "set_attention_type"):  # as a freshly loaded BigBird would be
        model.base_model.set_attention_type("block_sparse")
    return model(**inputs)


def loss(model, folder, task, texts=TEXTS):
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    if task == "clm":
        ids = torch.tensor([token for text in texts for token in [*tokenizer.encode(text), 0]])
        for block in ids.split(BLOCK):
            losses += cross_entropy(
                _run(model, input_ids=block[None]).logits[0, :-1], block[1:], reduction="none"
            )
        return torch.stack(losses).mean()
    for number, text in enumerate(texts):
        if task == "glue":
            logits = _run(model, **tokenizer(text, return_tensors="pt")).logits
            losses.append(cross_entropy(logits, torch.tensor([1 - number % 2])))
            continue
        row, word = tokenizer("what", text, return_tensors="pt"), text.split()[1]
        start = text.index(f" {word}") + 1
        first, last = (row.char_to_token(place, sequence_index=1) for place in (start, start + len(word) - 1))
        output = _run(model, **row)
        losses += [cross_entropy(output.start_logits, torch.tensor([first]))]
        losses += [cross_entropy(output.end_logits, torch.tensor([last]))]
    return torch.stack(losses).mean()


def train(folder, task, texts=TEXTS):
    model = load(folder, task).train()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model, folder, task, texts).backward()
        optimizer.step()
    return model.eval()


def gap(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return max((one - other).abs().max().item() for one, other in pairs)
