"""Answers that are too long to be learnt, or to be predicted."""

from utils_common import UserError
from utils_common.console import log, tell
from utils_common.data.rows import Rows, column
from utils_common.data.text_files import BadRow, BadRows
from utils_common.display import printable

from .flags import QaDataArguments
from .windows import ANSWER_TOKENS, MISFIT


def without_misfits(windows: Rows, data_args: QaDataArguments) -> Rows:
    """An answer that no window holds would be learnt as "no answer"."""
    misfits, bad_rows = column(windows, MISFIT), BadRows(data_args.skip_bad_rows)
    for name in dict.fromkeys(filter(None, misfits)):
        place = f"{', '.join(data_args.files['train']) or data_args.dataset_name} (id {printable(name)})"
        advice = "One of up to --doc_stride tokens always fits, so raise that, and --max_seq_length."
        bad_rows.report(BadRow(f"{place}: no window holds the whole answer. {advice}"))
    if not bad_rows.count:
        return windows
    tell(bad_rows.summary()[0])
    if all(misfits):
        raise UserError("No training answer fits into a window.")
    return windows.select([number for number, name in enumerate(misfits) if not name], keep_in_memory=True)


def count_long_answers(what: str, windows: Rows, data_args: QaDataArguments) -> None:
    lengths = [tokens for tokens in column(windows, ANSWER_TOKENS) if tokens]
    limit = data_args.max_answer_length
    if too_long := sum(tokens > limit for tokens in lengths):
        log.warning(
            f"{too_long:,} of {len(lengths):,} {what} answers have more than {limit} tokens, so no "
            f"prediction can match them. --max_answer_length {max(lengths)} would cover them all."
        )
