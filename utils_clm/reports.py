"""The final evaluation: scores, their intervals and any generated answers."""

from transformers import PreTrainedTokenizerBase

from utils_common.data import splits
from utils_common.data.rows import Rows, digest

from .blocks import unit_of
from .corpus import Corpus
from .margins import evidence_of, measures
from .splits import Split
from .trainer import ClmTrainer


def evaluate(trainer: ClmTrainer, corpora: dict[str, Split], rows: dict[str, Rows]) -> None:
    metrics: dict[str, float] = {}
    for split in splits.in_phase(corpora, "eval"):
        corpus, (prefix, _) = corpora[split], splits.affixes(split)
        metrics |= trainer.evaluate(rows[split], metric_key_prefix=prefix)
        if trainer.latest_sums is not None and trainer.is_world_process_zero():
            by = unit_of(corpus) if isinstance(corpus, Corpus) else "conversation"
            content, vocabulary = digest(list(corpus.row_keys())), _vocabulary(trainer.processing_class)
            found = evidence_of(split, trainer.latest_sums, by, content, vocabulary)
            trainer.output.write_intervals(found, measures(found), metrics)
            if trainer.generates:
                trainer.answerer.write(prefix)
    # The results file also has the perplexity under its bare name, where the stock script puts it.
    bare = {"perplexity": metrics["eval_perplexity"]} if "eval_perplexity" in metrics else {}
    trainer.save_metrics("eval", metrics | bare)


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> str:
    """Without added tokens, which leave the text's own as they were."""
    return digest(tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size))))
