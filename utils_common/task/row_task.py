"""The base of a task in which each row of a file gives one feature and one prediction."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, ClassVar

import datasets
from torch import Tensor
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from ..data import user_columns
from ..data.account import Account
from ..data.cells import Row
from ..data.sources import Source
from ..data.splits import row_key
from ..data.text_files import BadRows
from ..reporting.evidence import Evidence
from ..reporting.intervals import Measure, values_of
from ..training.records import Tree
from ..training.trainer import Trainer
from . import splits
from .report import Outcome, report, worst_rows
from .rows import COMMON_COLUMNS, KEPT, LINE, rows_behind, with_kept_columns
from .task import Features, Task, logits_of


class RowTask(Task[Trainer]):
    """A subclass gives `name`, `columns`, `label_column`, `read_row`, `decode` and `measures`."""

    columns: ClassVar[dict[str, Any]]  # those that `read_row` returns, with their `datasets` types
    label_column: ClassVar[str]  # it is None in a test row that has no label

    @staticmethod
    def read_row(row: Row) -> dict:
        """Check one row of a file, and return its `columns`. Raise `row.bad(cause)` for a faulty one."""
        raise NotImplementedError

    def choose_labels(self, tables: splits.Tables) -> None:
        """Set `self.labels` and the config's, from the tables as they are before any row is left out."""

    def group_of(self, row: dict) -> Hashable:
        """Rows of one group are held out together. By default a group is a row and its copies."""
        return self._key(row)

    def reduce(self, logits: Tensor) -> Tensor:
        """Shrink a batch's logits, on its device, to what `decode` needs."""
        return logits

    def decode(self, output: Any, feature: dict, row: dict) -> Any:
        """Turn one row's reduced logits into a prediction, in the form of its label."""
        raise NotImplementedError

    def measures(self, predictions: list, labels: list) -> dict[str, Measure]:
        """Define the metrics. Each gives its score, its interval and its comparison."""
        raise NotImplementedError

    def read(self) -> splits.Tables:
        data, args, label = self.flags.data, self.flags.training, self.label_column
        read = partial(_read, read_row=self.read_row, names=list(self.columns), label=label)
        columns = datasets.Features(self.columns | COMMON_COLUMNS)
        tables = splits.read_tables(read, columns, data, self.flags.model, args, self.cache)
        if "test" in tables:
            tables["test"] = splits.labelled_or_not(tables["test"], label)
        self.choose_labels(tables)

        def each(function: Callable[[dict], Hashable]) -> splits.EachRow:
            return lambda table: [function(row) for row in table]

        # A class is a stratum. Labels that are lists or numbers are too varied for that.
        strata = each(lambda row: row[label] if isinstance(row[label], str | int) else None)
        return splits.choose_rows(tables, each(self._key), strata, data, args, each(self.group_of))

    def _key(self, row: dict) -> str:
        return row_key(*(row[name] for name in self.columns if name != self.label_column))

    def trainer_options(self, features: Features) -> dict[str, Any]:
        def reduce(outputs: Tensor | tuple, _: object) -> Tensor:
            return self.reduce(logits_of(outputs))

        own = {"preprocess_logits_for_metrics": reduce, "post_process": self._decode_all}
        return super().trainer_options(features) | own

    def _decode_all(self, features: datasets.Dataset, outputs: Tree, _: object) -> tuple[list, list | None]:
        table = rows_behind(features, self.tables)
        predictions = list(map(self.decode, outputs, features.with_format(None), table))
        return predictions, table[self.label_column][:] if self.label_column in table.column_names else None

    def score(self, result: EvalPrediction) -> dict[str, float]:
        return values_of(self.measures(result.predictions, result.label_ids))

    def report(self, trainer: Trainer, phase: str, features: Features) -> None:
        report(trainer, phase, features, partial(self.outcome, features))

    def outcome(self, features: Features, split: str, output: PredictionOutput) -> Outcome:
        """What is written of a split. Override it to add files, tables or remarks."""
        table = rows_behind(features[split], self.tables, split)
        said, true = output.predictions, output.label_ids
        columns = {"id": table["id"][:], "line": table[LINE][:], "label": true, "prediction": said}
        if true is None:
            del columns["label"]
        lines = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        if true is None:
            return Outcome(with_kept_columns(lines, table))
        keys = [row_key(self._key(row), row[self.label_column]) for row in table]
        errors = [int(line["prediction"] != line["label"]) for line in lines]
        rows = {"key": keys, "id": columns["id"], "score": errors, "output": said}
        mistakes = [list(columns), *(list(lines[row].values()) for row in worst_rows(errors))]
        evidence = Evidence(self.name, rows, "error", self.measures(said, true))
        return Outcome(with_kept_columns(lines, table), evidence, tables={"mistakes": mistakes})


class _Watched(dict):
    """A row's cells, which tell the account which of them `read_row` takes."""

    def __init__(self, cells: dict, used: set) -> None:
        super().__init__(cells)
        self.used = used

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return super().get(name, default)


def _read(
    notes: list[str], source: Source, split: str, skip: bool, read_row: Callable, label: str, **given: Any
) -> Iterator[dict]:
    """Read the whole file whatever the limit, because the labels must not depend on the size of a sample."""
    bad_rows, classes = BadRows(skip), source.class_names(label)
    account, id_column = Account(source, bad_rows, split == "test"), source.layout.id_key

    def named(cell: Any) -> Any:  # a data set's class ids, of which -1 is none
        return list(map(named, cell)) if isinstance(cell, list) else dict(enumerate(classes or ())).get(cell)

    known = [*given["names"], id_column]
    for row in account.rows(source.rows(known, bad_rows), known):
        with bad_rows:
            row.cells = _Watched(
                row.cells | ({label: named(row.cells[label])} if classes else {}), account.used
            )
            cells = read_row(row) | {"id": row.id_in(id_column), LINE: row.line_or_place}
            if cells[label] is None and split != "test":
                raise row.bad(f"it has no {label!r} (rows with no label go in --test_file)")
            others = user_columns.pack(row, {name: name for name in cells})
            yield cells | {user_columns.PACKED: others, KEPT: row.kept}
    notes += account.summary()
