import sys

from datasets import Dataset
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from utils_common import Trainer, TrainingArguments, rank_zero_first

model_name, output_dir = sys.argv[1:]
args = TrainingArguments(output_dir)
with rank_zero_first():  # downloads and caches are filled once
    set_seed(args.seed)  # so that the new head is the same on every rank
    model = AutoModelForSequenceClassification.from_pretrained(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    texts = ["a real joy", "the worst soup I have tried", "superb", "it was awful", "five stars"]
    rows = Dataset.from_dict({**tokenizer(texts), "label": [1, 0, 1, 0, 1]})


def compute_metrics(result):
    margin = result.predictions[:, 1] - result.predictions[:, 0]
    return {"auc": roc_auc_score(result.label_ids, margin)}


trainer = Trainer(model, args, processing_class=tokenizer, compute_metrics=compute_metrics)
trainer.save_metrics("eval", trainer.evaluate(rows))
