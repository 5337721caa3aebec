"""Answering questions in memory with a saved model."""

from typing import Any

from utils_common import Inputs
from utils_common.data.account import with_kept
from utils_common.data.sources import Source
from utils_common.task import Predictor
from utils_common.task.rows import KEPT, LINE

from .flags import QaDataArguments
from .questions import read_rows
from .spans import best_spans, choose_answers
from .windows import Windowing


class QaPredictor(Predictor):
    data_flags = QaDataArguments

    def configure(self) -> None:
        self.windowing = Windowing.fit(self.tokenizer, self.max_length, self.data_args.doc_stride)
        self.config.num_labels = 2

    def predict(self, source: Source) -> list[dict]:
        flags = self.data_args
        rows: list[dict] = list(
            read_rows([], source, "test", flags.version_2_with_negative, flags.skip_bad_rows)
        )
        batch = self.as_batch(rows, "answers", "answer_starts")
        made = self.tokenize(batch, tokenizer=self.tokenizer, windowing=self.windowing, for_training=False)
        windows, by_id = made.to_pylist(), {row["id"]: row for row in rows}

        def reduce(outputs: Any, inputs: Inputs) -> dict:
            logits = outputs.start_logits.float(), outputs.end_logits.float()
            return best_spans(*logits, inputs, flags.n_best_size, flags.max_answer_length)

        spans = self.run(windows, reduce, extra=("null_position", "char_starts", "char_ends"))
        ids, contexts = ([window[name] for window in windows] for name in ("id", "context"))
        answers = choose_answers(ids, contexts, spans, flags)
        return [with_kept(one.as_record(by_id[one.id][LINE]), by_id[one.id][KEPT]) for one in answers]
