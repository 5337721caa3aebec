import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from utils_common import Trainer, TrainingArguments, rank_zero_first


class FocalTrainer(Trainer):
    loss_is_plain_mean = True  # no row's loss depends on another, so steps may be split by length

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        losses = torch.nn.functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none")
        loss = ((1 - torch.exp(-losses)) ** 2 * losses).mean()
        return (loss, outputs) if return_outputs else loss


model_name, output_dir = sys.argv[1:]
args = TrainingArguments(output_dir, optim="sgd", learning_rate=0.1)
with rank_zero_first():
    set_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    texts = ["a real joy", "the worst soup I have tried", "superb", "it was awful", "five stars"]
    rows = [{**tokenizer(text), "label": 1 - number % 2} for number, text in enumerate(texts)]

trainer = FocalTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
trainer.train()
trainer.save_metrics("eval", trainer.evaluate(rows))
