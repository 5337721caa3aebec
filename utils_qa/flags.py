"""The flags of run_qa.py."""

from dataclasses import dataclass

from utils_common.flags import PaddedDataArguments
from utils_common.roles import BY_METRIC, flag, setting


@dataclass
class QaDataArguments(PaddedDataArguments):
    max_seq_length: int = flag(384, "The tokens in a window.", saved=True, least=1)
    doc_stride: int = flag(128, "The context tokens that neighbouring windows share.", saved=True, least=0)
    n_best_size: int = setting(20, "How many answers to list in the n-best file.", least=1, saved=True)
    max_answer_length: int = flag(
        30, "The most tokens of a predicted answer.", decides=BY_METRIC, least=1, saved=True
    )
    version_2_with_negative: bool = flag(False, "Some questions have no answer, as in SQuAD 2.0.", saved=True)
    null_score_diff_threshold: float = flag(
        0.0, "Give no answer if that outscores the best by more than this.", decides=BY_METRIC, saved=True
    )
