"""The flags of run_clm.py."""

import re
from dataclasses import dataclass

from utils_common import UserError
from utils_common.flags import DataArguments, ModelArguments
from utils_common.roles import BY_METRIC, flag, setting


@dataclass
class ClmModelArguments(ModelArguments):
    model_type: str | None = flag(None, "To train from scratch: the architecture, such as gpt2 or llama.")
    config_overrides: str | None = flag(None, "To train from scratch: settings, as in n_layer=2,n_embd=64.")
    dtype: str = flag(
        "float32",
        "The type of weights that are not trained.",
        choices=["float32", "bfloat16", "float16", "auto"],
        saved=True,
    )

    def __post_init__(self) -> None:
        if not (self.model_name_or_path or self.config_name or self.model_type):
            raise UserError("Give --model_name_or_path or, to train from scratch, --model_type.")
        if not (self.model_name_or_path or self.tokenizer_name):
            raise UserError("Training from scratch needs --tokenizer_name.")
        if self.config_overrides and self.model_name_or_path:
            raise UserError("--config_overrides is for training from scratch, not for --model_name_or_path.")


@dataclass
class ClmDataArguments(DataArguments):
    block_size: int | None = flag(
        None, "Tokens in a block: 1024, or 4096 for chat.", saved=True, measures=True
    )
    eval_stride: int | None = flag(
        None, "Score with windows that move by so many tokens.", decides=BY_METRIC, saved=True, measures=True
    )
    packing: bool = flag(
        True, "Join documents into blocks, or else keep each apart.", saved=True, measures=True
    )
    streaming: bool = flag(False, "Read the data as it is needed. Training then needs --max_steps.")
    validation_split_percentage: float = flag(5, "With no validation data, hold out this share of the rows.")
    keep_linebreaks: bool = flag(
        True, "Keep a text file's line breaks. Otherwise they become spaces.", saved=True, measures=True
    )
    text_column_name: str | None = flag(
        None, "A table's column of documents, if not `text` or the only one.", saved=True
    )
    rows_are: str = flag(
        "auto", "What a table's rows are.", choices=["auto", "documents", "lines"], saved=True
    )
    prompt_column_name: str | None = flag(
        None, "The column of prompts, if not `prompt` or `instruction`.", saved=True
    )
    completion_column_name: str | None = flag(
        None, "The column of answers, or of whole conversations.", saved=True
    )
    chat_template: str | None = setting(None, "A Jinja file in place of the tokenizer's template, or `none`.")
    chat_template_kwargs: str | None = flag(None, 'For the template: {"enable_thinking": false}', saved=True)
    train_on_inputs: bool = flag(
        False, "Score every token of a conversation, and not only the answers.", saved=True, measures=True
    )
    predict_with_generate: bool = flag(False, "Also generate and score the last answers.", decides=BY_METRIC)
    max_new_tokens: int = flag(
        256, "The most tokens of a generated answer.", decides=BY_METRIC, least=1, saved=True
    )
    answer_pattern: str | None = flag(
        None,
        "A regular expression whose last match, or its group, is the answer.",
        decides=BY_METRIC,
        saved=True,
        measures=True,
    )
    stop_strings: list[str] | None = flag(None, "Texts that end a generation.", decides=BY_METRIC, saved=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise UserError(f"--answer_pattern is not a regular expression: {error}.") from None
        if "" in (self.stop_strings or ()):
            raise UserError("--stop_strings takes no empty text.")
