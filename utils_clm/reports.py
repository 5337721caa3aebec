"""The final evaluation: scores, their intervals and any generated answers."""

from utils_common.data import splits
from utils_common.data.rows import Rows, digest
from utils_common.task.report import Outcome, write

from .blocks import unit_of
from .corpus import Corpus
from .splits import Split
from .trainer import ClmTrainer
from .units import evidence_of


def evaluate(trainer: ClmTrainer, corpora: dict[str, Split], rows: dict[str, Rows]) -> None:
    metrics: dict[str, float] = {}
    for split in splits.in_phase(corpora, "eval"):
        corpus, (prefix, _) = corpora[split], splits.affixes(split)
        metrics |= trainer.evaluate(rows[split], metric_key_prefix=prefix)
        if trainer.latest_sums is not None and trainer.is_world_process_zero():
            by = unit_of(corpus) if isinstance(corpus, Corpus) else "conversation"
            # Added tokens leave the text's own as they were.
            tokenizer, content = trainer.processing_class, digest(list(corpus.row_keys()))
            vocabulary = digest(tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size))))
            evidence = evidence_of(trainer.latest_sums, by, content, vocabulary)
            answers = trainer.answerer.lines() if trainer.generates else None
            write(trainer, split, Outcome(answers, evidence), metrics)
    # The results file also has the perplexity under its bare name, where the stock script puts it.
    bare = {"perplexity": metrics["eval_perplexity"]} if "eval_perplexity" in metrics else {}
    trainer.save_metrics("eval", metrics | bare)
