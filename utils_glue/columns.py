"""Which columns hold the text and the label. Where that is not plain, the user is asked."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from utils_common import UserError
from utils_common.data.cells import column_key
from utils_common.data.sources import without_absent
from utils_common.flags import split_commas

from .flags import GlueDataArguments

PAIRS = [
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1_string", "#2_string"),
]
TEXTS = "text sentence review comment message tweet utterance content body question".split()
LABELS = ["label", "labels", "gold_label"]
OTHER_LABELS = "category class target intent sentiment score rating is_duplicate quality".split()
IDS = ["id", "idx", "index", "uid", "guid"]


@dataclass(frozen=True)
class Columns:
    texts: tuple[str, ...]
    label: str | None
    id: str | None
    tags: tuple[str, ...] = ()  # columns of 0 and 1, in place of `label`


def _label_names(data_args: GlueDataArguments) -> list[str]:
    return split_commas([data_args.label_column_name or "label"]) or []


def known_names(data_args: GlueDataArguments) -> set[str]:
    given = [*(split_commas(data_args.text_column_names) or ()), *_label_names(data_args)]
    given += filter(None, [data_args.id_column_name])
    return {*chain(*PAIRS), *TEXTS, *LABELS, *OTHER_LABELS, *IDS, *map(column_key, given)}


def pick_as_trained(
    file: str, names: list[str], data_args: GlueDataArguments, taken: Collection[str], needs_label: bool
) -> Columns:
    """Pick the columns that the model was saved with or, if those have usual names, other usual ones."""
    flags, saved = without_absent(data_args, taken, names), tuple(data_args.text_column_names or ())
    if "text_column_names" in taken and (saved in PAIRS or (len(saved) == 1 and saved[0] in TEXTS)):
        flags.text_column_names = None
        return pick_columns(file, names, flags, Columns(saved, None, None), needs_label)
    return pick_columns(file, names, flags, None, needs_label)


def pick_columns(
    file: str, names: list[str], data_args: GlueDataArguments, earlier: Columns | None, needs_label: bool
) -> Columns:
    """`earlier` is the pick for another split of this run, which this one follows where it can."""
    found = f"{file} has the columns {', '.join(name[:40] for name in names)}"
    no_header = " If it has no header, give --column_names."
    free = [name for name in names if not (name in IDS or name.endswith("_id") or name.startswith("__"))]
    carried = [data_args.id_column_name or "", *(split_commas(data_args.keep_columns) or ())]
    task, own_id = data_args.task, column_key(carried[0])
    free = [name for name in free if name != own_id]

    label = _named_label(names, data_args, earlier)
    named = tuple(map(column_key, _label_names(data_args)))
    tags = named if label is None and len(named) > 1 else ()
    if not set(tags) <= set(names):
        if needs_label:
            raise UserError(f"--label_column_name names a column that is not there: {found}.")
        tags = ()
    free, needs_label = [name for name in free if name not in tags], needs_label and not tags
    if given := split_commas(data_args.text_column_names):
        texts = tuple(map(column_key, given))
        if not set(texts) <= set(names):
            raise UserError(f"--text_column_names names a column that is not there: {found}.")
    else:
        usual = [earlier.texts] if earlier else [task.texts, task.tsv_texts or task.texts] if task else []
        texts = next((option for option in usual if set(option) <= set(names)), ())
        others = [name for name in free if name != label]
        texts = texts or _plain_texts(others, label is not None or not needs_label)
        if not texts or (usual and len(texts) != len(usual[0])):
            raise UserError(f"{found}. Say which hold the text, with --text_column_names.{no_header}")

    rest = [name for name in free if name not in texts and name not in map(column_key, carried)]
    is_named_elsewhere = data_args.label_column_name or (earlier and earlier.label) or task
    if label is None and needs_label and len(rest) == 1 and not is_named_elsewhere:
        label = rest[0]
    if label is None and needs_label:
        raise UserError(f"{found}. Say which holds the label, with --label_column_name.{no_header}")
    return Columns(texts, label, next((name for name in (own_id, *IDS) if name in names), None), tags)


def _named_label(names: list[str], data_args: GlueDataArguments, earlier: Columns | None) -> str | None:
    if data_args.label_column_name:
        choices = [[column_key(data_args.label_column_name)]]
    elif earlier and earlier.label:
        choices = [[earlier.label], LABELS]
    elif data_args.task:
        choices = [[data_args.task.tsv_label], LABELS]
    else:
        choices = [LABELS[:1], LABELS, OTHER_LABELS]
    present = ([name for name in choice if name in names] for choice in choices)
    return next((found[0] for found in present if len(found) == 1), None)


def _plain_texts(names: list[str], rest_is_text: bool) -> tuple[str, ...]:
    pairs = [pair for pair in PAIRS if set(pair) <= set(names)]
    singles: list[tuple[str, ...]] = [(name,) for name in TEXTS if name in names]
    if ("question",) in singles and len(names) > 1:
        singles.append(())  # a question is often half of a pair, so it is not plain
    options = pairs or singles or ([tuple(names)] if len(names) == 1 and rest_is_text else [])
    return options[0] if len(options) == 1 else ()
