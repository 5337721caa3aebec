"""Which run is better? It reads output folders of one task, and loads no model.

    python examples/compare_runs.py outputs/a outputs/b
    python examples/compare_runs.py outputs/sweep/*

Of two folders it gives B less A, and the rows that changed most. Of more, it groups those that differ only in
their seed, and sets each group against the best.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from utils_common.data.splits import named
from utils_common.directions import lower_is_better
from utils_common.display import printable, printable_lines, show
from utils_common.errors import UserError
from utils_common.reporting import evidence, gains, sweeps
from utils_common.reporting.evidence import Evidence
from utils_common.reporting.intervals import Interval
from utils_common.storage.files import to_json

ROWS_SHOWN = 10
ONE_SEED = "With one seed, training noise is unmeasured: another seed might turn a verdict round."

Scored = dict[Path, Evidence]  # one set of rows, as each folder has scored it


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def shared_sets(folders: list[Path]) -> list[Scored]:
    """Find each set of rows that all the folders were scored on."""
    first, found = folders[0], {path: [one.by_key() for one in evidence.read(path)] for path in folders}
    for folder, (one, *_) in found.items():
        if one.task != found[first][0].task:
            raise UserError(
                f"{first} is a run of the task {found[first][0].task}, and {folder} of {one.task}."
            )
    sets, unshared = [], []
    for ours in found[first]:
        same = {
            path: [one for one in found[path] if one.columns["key"] == ours.columns["key"]] for path in found
        }
        if other := next((folder for folder in folders if not same[folder]), None):
            unshared.append(f"{other} was not scored on the {ours.split} rows of {first}.")
        else:
            sets.append({path: max(same[path], key=lambda one: one.split == ours.split) for path in same})
            require_one_measure(sets[-1])
    if not sets:
        require_one_measure({folder: found[folder][0] for folder in folders})  # such a flag may be the cause
        raise UserError(
            f"These folders were scored on different rows. {unshared[0]} For held-out rows, give all runs "
            "one --data_seed."
        )
    for line in unshared:
        note(f"Warning: {line}")
    return sets


def require_one_measure(scored: Scored) -> None:
    seen: dict[str, tuple[Path, object]] = {}
    for folder, one in scored.items():
        for name, value in one.flags.items():
            if value == evidence.UNKNOWN:
                note(f"Warning: {folder} does not tell its --{name}. This holds only if all have the same.")
                continue
            other, its_value = seen.setdefault(name, (folder, value))
            if value != its_value:
                raise UserError(
                    f"{other} was scored with --{name} {its_value}, and {folder} with {value}, so their "
                    f"scores measure different things. Score the models again with one --{name}."
                )


def metrics_of(
    sets: list[Scored], groups: list[list[Path]], wanted: str | None
) -> dict[str, list[gains.Scores]]:
    """Each group's scores, for each metric that all the folders have in one unit."""
    found, keys = {}, []
    for scored in sets:
        first, units = next(iter(scored.values())), min((one.units() for one in scored.values()), key=max)
        for name in first.measures:
            measures = [one.measures.get(name) for one in scored.values()]
            if None not in measures and len({getattr(one, "unit", None) for one in measures}) == 1:
                keys.append(key := named(first.split, name))
                if wanted in (None, key, name):
                    runs = [[scored[folder].measures[name] for folder in folders] for folders in groups]
                    found[key] = gains.score_groups(runs, units)
    if not found:
        raise UserError(f"These folders share {'only ' + ', '.join(keys) if keys else 'no metric'}.")
    return found


def verdict(key: str, interval: Interval, if_better: str, if_worse: str) -> list[str]:
    """The interval of a gain, and what follows from it."""
    low, high, _, _, reason = interval
    if low is None or high is None:
        return ["", f"no verdict: {reason}"]
    word = (
        "no clear difference"
        if low <= 0 <= high
        else if_better
        if (high < 0) == lower_is_better(key)
        else if_worse
    )
    return [f"{low:+.4g} to {high:+.4g}", word]


def print_table(lines: list[list]) -> None:
    cells = [[show(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_changes(a: Evidence, b: Evidence) -> None:
    change = np.abs(np.subtract(b.columns["score"], a.columns["score"]))
    rows = [row for row in np.argsort(-change, kind="stable")[:ROWS_SHOWN] if change[row]]
    print(f"\nThe {a.split} rows that changed most{'' if rows else ': none'}")
    if rows:
        header = ["id", f"{a.score_name} in A", "in B", "A says", "B says"]
        said = [[str(one.columns["output"][row])[:40] for one in (a, b)] for row in rows]
        scores = [[a.columns["id"][row], a.columns["score"][row], b.columns["score"][row]] for row in rows]
        print_table([header, *(left + right for left, right in zip(scores, said, strict=True))])


def compare_two(a: Path, b: Path, metric: str | None, as_json: bool) -> None:
    sets, found = shared_sets([a, b]), {}
    lines: list[list] = [["metric", "A", "B", "B - A", "95% interval", "verdict"]]
    for key, (old, new) in metrics_of(sets, [[a], [b]], metric).items():
        interval, before, after = gains.interval_of_gain(old, new), old.values.item(), new.values.item()
        found[key] = {"difference": after - before, "low": interval.low, "high": interval.high}
        lines.append(
            [
                key,
                before,
                after,
                f"{after - before:+.4g}",
                *verdict(key, interval, "B is better", "A is better"),
            ]
        )
    if as_json:
        print(to_json(found), end="")
        return
    print_table(lines)
    print(ONE_SEED)
    for scored in sets:
        print_changes(scored[a], scored[b])


def rank(key: str, scores: list[gains.Scores], groups: dict[str, list[Path]]) -> list[dict]:
    """Each group's result against the best, best first."""
    sign = 1 if lower_is_better(key) else -1
    order = np.argsort([sign * one.values.mean() for one in scores], kind="stable")  # NaN comes last
    best, results = scores[order[0]], list[dict]()
    for number in order:
        (name, folders), own = list(groups.items())[number], scores[number]
        interval = gains.interval_of_gain(best, own, len(groups))
        shown, word = (
            verdict(key, interval, "better", "worse than the best") if results else ("", "the best mean")
        )
        spread = float(own.values.std(ddof=1)) if len(folders) > 1 else None
        result = {"group": name, "folders": folders, "mean": float(own.values.mean()), "spread": spread}
        result["difference"] = float(own.values.mean() - best.values.mean())
        results.append(result | {"low": interval.low, "high": interval.high, "shown": shown, "verdict": word})
    return results


def compare_sweep(folders: list[Path], metric: str | None, as_json: bool) -> None:
    sets = shared_sets(folders)
    groups, repeats = sweeps.group({folder: one.reading for folder, one in sets[0].items()})
    for folder in repeats:
        note(f"Warning: {folder} repeats another run, seed and all, and is left out.")
    found = {key: rank(key, one, groups) for key, one in metrics_of(sets, [*groups.values()], metric).items()}
    for key, results in found.items():
        lines: list[list] = [[key, "seeds", "mean", "spread", "less the best", "95% interval", "verdict"]]
        for one in results:
            spread, shown = "" if one["spread"] is None else f"{one['spread']:.3g}", one.pop("shown")
            gain = f"{one['difference']:+.4g}" if len(lines) > 1 else ""
            lines.append(
                [one["group"], len(one["folders"]), one["mean"], spread, gain, shown, one["verdict"]]
            )
        if not as_json:
            print_table(lines)
            print()
    if as_json:
        print(to_json(found), end="")
        return
    pairs = gains.comparisons(len(groups))
    print(f"The spread is the seeds' standard deviation. Comparisons that the intervals allow for: {pairs}.")
    if min(map(len, groups.values())) == 1:
        print(ONE_SEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="the runs' output folders")
    parser.add_argument("--metric", help="this one alone, as in accuracy or predict_f1")
    parser.add_argument("--json", action="store_true", help="print only each difference and its interval")
    flags = parser.parse_args()
    try:
        if len(flags.folders) == 2:
            compare_two(flags.folders[0], flags.folders[1], flags.metric, flags.json)
        else:
            compare_sweep(flags.folders, flags.metric, flags.json)
    except UserError as error:
        sys.exit(f"Error: {printable_lines(str(error))}")


if __name__ == "__main__":
    main()
