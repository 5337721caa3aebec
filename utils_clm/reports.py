"""The final evaluation: scores, their intervals, each document's loss and any generated answers."""

from collections.abc import Iterator

import numpy as np

from utils_common import lengths
from utils_common.console import log
from utils_common.data import splits
from utils_common.data.account import with_kept
from utils_common.data.rows import Rows, digest, is_stream
from utils_common.data.rows import lengths as lengths_of
from utils_common.reporting.intervals import Share
from utils_common.task.report import Outcome, write

from .blocks import unit_of
from .corpus import Corpus, Record
from .packing import UNKNOWN
from .splits import Split
from .trainer import ClmTrainer
from .units import evidence_of, totals


def evaluate(trainer: ClmTrainer, corpora: dict[str, Split], rows: dict[str, Rows]) -> None:
    metrics: dict[str, float] = {}
    for split in splits.in_phase(corpora, "eval"):
        metrics |= trainer.evaluate(rows[split], metric_key_prefix=splits.affixes(split)[0])
        if trainer.latest_sums is not None and trainer.is_world_process_zero():
            write(
                trainer,
                split,
                _outcome(trainer, split, corpora[split], rows[split], trainer.latest_sums),
                metrics,
            )
    # The results file also has the perplexity under its bare name, where the stock script puts it.
    bare = {"perplexity": metrics["eval_perplexity"]} if "eval_perplexity" in metrics else {}
    trainer.save_metrics("eval", metrics | bare)


def _outcome(trainer: ClmTrainer, split: str, corpus: Split, rows: Rows, sums: dict) -> Outcome:
    tokenizer, records, is_text = trainer.processing_class, list(corpus.records()), isinstance(corpus, Corpus)
    flags = _measuring_flags(trainer, rows, is_text)
    by = unit_of(corpus, bool(flags.get("packing", True))) if isinstance(corpus, Corpus) else "conversation"
    content = digest(list(corpus.row_keys()) if is_text else [record.key for record in records])
    # Added tokens leave the text's own as they were.
    vocabulary = digest(tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size))))
    evidence = evidence_of(sums, by, content, vocabulary, {one.number: one.key for one in records})
    evidence.flags = flags
    numbers, own = totals(sums, "document" if is_text else "unit")
    if UNKNOWN in numbers:
        log.warning("tokenize has lost a column of its batch, so no document gets a loss of its own.")
        return Outcome(evidence=evidence)
    found = {
        number: {"loss": nats / tokens, "tokens": int(tokens)}
        for number, nats, tokens in zip(numbers, own["loss"].tolist(), own["tokens"].tolist(), strict=True)
    }
    if trainer.generates:
        answers = {answer.number: answer for answer in trainer.answerer.latest}
        found = {
            number: one | answers[number].as_line(bool(trainer.answerer.pattern))
            for number, one in found.items()
            if number in answers
        }
        if len(found) == len(numbers):
            evidence.measures["exact_match"] = Share(
                np.array([answers[number].is_right for number in numbers])
            )
        trainer.answerer.count_unmatched(split)
    return Outcome(_lines(records, found, is_text), evidence)


def _measuring_flags(trainer: ClmTrainer, rows: Rows, is_text: bool) -> dict[str, object]:
    """Of the flags that decide what a score measures, those that do so here, as they were settled."""
    flags = dict(trainer.args.provenance.measuring)
    size = lengths.of(trainer.processing_class).get("block_size")
    stride = getattr(trainer.data_args, "eval_stride", None)
    flags |= {"block_size": size, "eval_stride": None if stride == size else stride}
    if not is_text and not is_stream(rows) and size and lengths_of(rows).max() < size:
        flags["block_size"] = "large enough for every row"
    idle = {"train_on_inputs"} if is_text else {"packing", "keep_linebreaks"}
    idle |= set() if trainer.generates else {"answer_pattern"}
    return {name: value for name, value in flags.items() if name not in idle}


def _lines(records: list[Record], found: dict[int, dict], is_text: bool) -> Iterator[dict]:
    """An empty document has no loss. A conversation that has none was a bad row."""
    for record in records:
        if is_text or record.number in found:
            yield with_kept(record.names | found.get(record.number, {"loss": None, "tokens": 0}), record.kept)
