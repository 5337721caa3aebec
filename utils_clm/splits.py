"""Which rows of which source make each split, and whether they are plain text or conversations."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import datasets

from utils_common import TrainingArguments, UserError
from utils_common.cache import Cache
from utils_common.console import log, tell
from utils_common.data import sources, splits
from utils_common.data.account import Account
from utils_common.data.cells import Row, column_key
from utils_common.data.sources import Source
from utils_common.data.text_files import BadRows, kind_of
from utils_common.flags import ModelArguments
from utils_common.task.splits import note_overlap

from .chat import layouts
from .chat.layouts import Conversations
from .corpus import Corpus
from .flags import ClmDataArguments

MOST_HELD_FROM_A_STREAM = 1000
ROWS_THAT_DECIDE = 1000  # whether a table holds lines
TEXT_COLUMNS = ("text", "content", "document", "body")
OTHER_COLUMNS = ("id", "idx", "index")
SURVEY = datasets.Features(facts=datasets.Value("string"))

Split = Corpus | Conversations


def find_corpora(
    data_args: ClmDataArguments, model_args: ModelArguments, args: TrainingArguments, cache: Cache
) -> dict[str, Split]:
    """Each split that the run needs. Local files are read through once, to check and count them."""
    if args.do_train and data_args.streaming and args.max_steps <= 0 and not args.dry_run:
        raise UserError("Training with --streaming needs --max_steps, because a stream has no length.")
    idle = args.provenance.given & {"answer_pattern", "stop_strings"}
    if idle and args.do_eval and not (data_args.predict_with_generate or args.do_predict or args.do_train):
        raise UserError(f"--{min(idle)} would do nothing. Add --predict_with_generate or --do_predict.")
    dataset = (
        sources.open_dataset(data_args, model_args, data_args.streaming) if data_args.dataset_name else {}
    )
    holds_out = bool(data_args.validation_split_percentage) and not sources.find_source(
        "validation", data_args, dataset
    )
    found = sources.find_sources(data_args, args, dataset, may_lack=["validation"] if holds_out else [])
    if holds_out and args.do_eval:
        if not (whole := found.get("train") or sources.find_source("train", data_args, dataset)):
            raise UserError("This run needs validation data. Give --validation_file or --dataset_name.")
        found["validation"] = whole
        whole.record("validation", args)
    sources.name_unused(data_args, dataset, found)

    corpora = {}
    for split, source in found.items():
        corpus = _recognised(source, data_args, args.provenance.taken, is_test=split == "test")
        for path in source.paths[1:] if not source.is_text else ():
            _require_alike(corpus, Source(str(path), [path], source.layout), data_args, args, split)
        limit = sources.row_limit(split, data_args)
        corpus = _surveyed(corpus if holds_out else replace(corpus, stop=limit), cache)
        start, stop = 0, corpus.stop
        if holds_out and split != "test":
            held = _held_out(corpus, data_args.validation_split_percentage)
            if not held and args.do_eval:
                raise UserError(
                    f"{source.name} has one row, too few to hold any out. Give --validation_file."
                )
            start, stop = (held, stop) if split == "train" else (0, held)
        if limit:
            stop = min(start + limit, stop or start + limit)
        corpora[split] = replace(corpus, start=start, stop=stop)
        log.info(f"{split}: {corpus} {start + 1:,} to {f'{stop:,}' if stop else 'the end'} of {source.name}")
    has_other_rows = "block_size" in args.provenance.given or Conversations in map(type, corpora.values())
    if has_other_rows and "eval_stride" in args.provenance.taken:
        data_args.eval_stride = None  # it was for the blocks that the model was trained on
    for split in splits.in_phase(corpora, "eval"):
        _check_validation(split, corpora, data_args, args, cache)
    return corpora


def _check_validation(
    split: str, corpora: dict[str, Split], data_args: ClmDataArguments, args: TrainingArguments, cache: Cache
) -> None:
    scored, trained = corpora[split], corpora.get("train")
    if isinstance(scored, Corpus) and data_args.predict_with_generate:
        raise UserError(f"--predict_with_generate needs answers to compare with. {layouts.NAME_THEM}")
    if isinstance(scored, Conversations) and data_args.eval_stride:
        raise UserError("--eval_stride is for plain text. A conversation is never split.")
    if trained and not isinstance(trained.source.dataset, datasets.IterableDataset):
        counts = json.loads(cache.rows(_overlap, SURVEY, scored=scored, trained=trained)[0]["facts"])
        note_overlap(split, counts["shared"], counts["rows"], args)


def _overlap(notes: list[str], scored: Split, trained: Split) -> Iterator[dict[str, object]]:
    times = Counter(scored.row_keys())
    shared = {key for key in trained.row_keys() if key in times}
    yield {"facts": json.dumps({"shared": sum(times[key] for key in shared), "rows": times.total()})}


def _recognised(source: Source, data_args: ClmDataArguments, taken: set[str], is_test: bool) -> Split:
    skip = data_args.skip_bad_rows
    if source.is_text:
        if is_test:
            raise UserError(
                f"{source.name}: prompts go into a table with a `prompt` column, or one of `messages`."
            )
        if not data_args.packing:
            raise UserError(
                f"--packing false keeps a table's rows apart, and {source.name} is plain text. Save it as "
                "JSON Lines, with each document as a `text`."
            )
        return Corpus(source, None, data_args.keep_linebreaks, skip)
    if text := next((path for path in source.paths if kind_of(path) in sources.TEXT), None):
        raise UserError(f"{text} is plain text, and other files of its split are tables. Give one kind.")
    named = (data_args.text_column_name, data_args.prompt_column_name, data_args.completion_column_name)
    known = [*TEXT_COLUMNS, *OTHER_COLUMNS, *layouts.COLUMNS, *(column_key(name) for name in named if name)]
    row = next(source.rows(known, BadRows(skip)), None)
    if row is None:
        raise UserError(f"{source.name} has no rows.")
    data_args = sources.without_absent(data_args, taken, row.cells)
    column = _text_column(row, data_args)
    if layout := layouts.find_layout(row, data_args, column, is_test):
        return Conversations(source, layout, skip, is_test)
    if column is None:
        raise UserError(
            f"{source.name} has the columns {', '.join(name[:40] for name in row.cells)}. Say which holds "
            f"the text, with --text_column_name. {layouts.NAME_THEM} If it has no header, give "
            "--column_names."
        )
    corpus = Corpus(source, column, data_args.keep_linebreaks, skip)
    return replace(
        corpus,
        rows_are_documents=not data_args.packing or _holds_documents(corpus, column, data_args.rows_are),
    )


def _require_alike(
    first: Split, file: Source, data_args: ClmDataArguments, args: TrainingArguments, split: str
) -> None:
    """A split is read as its first file is, which must suit each further one."""
    if next(file.rows((), BadRows(skip=True)), None):
        own = _recognised(file, data_args, args.provenance.taken, is_test=split == "test")
        if len({one.column if isinstance(one, Corpus) else one.layout for one in (first, own)}) > 1:
            raise UserError(
                f"{file.name} has {own}, and the first file of its split {first}. Give one layout."
            )


def _text_column(row: Row, data_args: ClmDataArguments) -> str | None:
    wanted = [column_key(data_args.text_column_name)] if data_args.text_column_name else TEXT_COLUMNS
    options = [name for name in wanted if name in row.cells][:1]
    if not options and not data_args.text_column_name:
        options = [name for name in row.cells if name not in OTHER_COLUMNS]
    return options[0] if len(options) == 1 else None


def _holds_documents(corpus: Corpus, column: str, rows_are: str) -> bool:
    """Rows that are single lines and keep their line break, as WikiText's do, were cut from one text."""
    if rows_are != "auto":
        return rows_are == "documents"
    rows = islice(corpus.source.rows([column], BadRows(corpus.skip_bad_rows)), ROWS_THAT_DECIDE)
    texts = (text for row in rows if isinstance(text := row.cells.get(column), str) and text)
    return any(text.find("\n") != len(text) - 1 for text in texts)


def _held_out(corpus: Split, percentage: float) -> int:
    """A stream passes over its held-out rows at each start and on each rank, so they are few."""
    size, is_stream = corpus.stop, isinstance(corpus.source.dataset, datasets.IterableDataset)
    if size is None:  # only a stream that ends early is counted
        size = sum(1 for _ in islice(corpus.source.dataset, 2 * MOST_HELD_FROM_A_STREAM))
        if size == 2 * MOST_HELD_FROM_A_STREAM:
            return MOST_HELD_FROM_A_STREAM
    held = min(max(1, round(size * percentage / 100)), size - 1)
    return min(held, MOST_HELD_FROM_A_STREAM) if is_stream else held


def _surveyed(corpus: Split, cache: Cache) -> Split:
    """The corpus with its number of rows and its columns."""
    dataset = corpus.source.dataset
    if isinstance(dataset, datasets.IterableDataset):  # reading it through would mean downloading it all
        split = (dataset.info.splits or {}).get(str(dataset.split))
        notes: list[str] = []
        facts = json.loads(str(next(_survey(notes, replace(corpus, stop=1)))["facts"]))
        for note in notes:
            tell(note)
        keys = {name: facts[name] for name in facts.keys() & {"template_keys"}}
        return replace(corpus, stop=split.num_examples or None if split else None, **keys)
    corpus = replace(corpus, **json.loads(cache.rows(_survey, SURVEY, corpus=corpus)[0]["facts"]))
    if not corpus.stop:
        raise UserError(f"{corpus.source.name} is empty.")
    return corpus


def _survey(notes: list[str], corpus: Split) -> Iterator[dict[str, object]]:
    account = Account(corpus.source, BadRows(corpus.skip_bad_rows), getattr(corpus, "is_test", False))
    facts = json.dumps(corpus.survey(account))
    notes += account.summary()
    yield {"facts": facts}
