"""The flags of run_qa.py."""

from dataclasses import dataclass

from utils_common import UserError
from utils_common.arguments import flag
from utils_common.flags import PaddedDataArguments


@dataclass
class QaDataArguments(PaddedDataArguments):
    max_seq_length: int = flag(384, "The tokens in a window: the question and a part of the context.")
    doc_stride: int = flag(128, "How many context tokens two neighbouring windows share.")
    n_best_size: int = flag(20, "How many answers to list in the n-best file.")
    max_answer_length: int = flag(30, "The most tokens that a predicted answer may have.")
    version_2_with_negative: bool = flag(False, "Some questions have no answer, as in SQuAD 2.0.")
    null_score_diff_threshold: float = flag(
        0.0, "Give no answer if that outscores the best by more than this."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_best_size < 1 or self.doc_stride < 0:
            raise UserError("--n_best_size must be at least 1, and --doc_stride at least 0.")
