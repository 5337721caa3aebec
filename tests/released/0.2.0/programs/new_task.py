import sys

from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    set_seed,
)

from utils_common import Trainer, TrainingArguments, rank_zero_first

SENTENCES = ["we met Ada in Kendal", "the bridge at Ripon", "Hugo drew the plans", "it is long", "ask Mira"]


def tag(sentence):
    """Class 1 is a name. Only a word's first token is labelled."""
    words = sentence.split()
    row = tokenizer(words, is_split_into_words=True)
    owners = row.word_ids()
    row["labels"] = [
        -100 if word is None or word in owners[:place] else int(words[word].istitle())
        for place, word in enumerate(owners)
    ]
    return row


def compute_metrics(result):
    labelled = result.label_ids != -100
    return {"accuracy": (result.predictions == result.label_ids)[labelled].mean()}


model_name, output_dir = sys.argv[1:]
args = TrainingArguments(output_dir, optim="sgd", learning_rate=0.1, per_device_eval_batch_size=2)
with rank_zero_first():
    set_seed(args.seed)
    model = AutoModelForTokenClassification.from_pretrained(model_name, num_labels=2)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    rows = [tag(sentence) for sentence in SENTENCES]

trainer = Trainer(
    model,
    args,
    data_collator=DataCollatorForTokenClassification(tokenizer),
    train_dataset=rows,
    eval_dataset=rows,
    compute_metrics=compute_metrics,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
)
with trainer.job():  # a restart anywhere in this block resumes, and is not refused as finished
    trainer.train()
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())
