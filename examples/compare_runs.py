"""Is run B better than run A? It reads two output folders of one task, and loads no model.

    python examples/compare_runs.py outputs/a outputs/b

The intervals cover the choice of rows. They do not cover the training seed.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from utils_common import UserError, cli
from utils_common.arguments import lower_is_better
from utils_common.console import log, show
from utils_common.data.splits import named
from utils_common.reporting import evidence
from utils_common.reporting.evidence import Evidence

ROWS_SHOWN = 10


def paired_sets(first: Path, second: Path) -> list[tuple[Evidence, Evidence]]:
    """Find each set of rows that both folders were scored on."""
    ours, theirs = ([one.by_key() for one in evidence.read(folder)] for folder in (first, second))
    if ours[0].task != theirs[0].task:
        raise UserError(f"{first} is a run of the task {ours[0].task}, and {second} of {theirs[0].task}.")
    pairs, unpaired = [], []
    for a in ours:
        same = [b for b in theirs if a.columns["key"] == b.columns["key"]]
        if same:
            pairs.append((a, next((b for b in same if b.split == a.split), same[0])))
        else:
            unpaired.append(f"{second} was not scored on the {a.split} rows of {first}.")
    if not pairs:
        raise UserError(
            f"These folders were scored on different rows. {unpaired[0]} For held-out rows, give both runs "
            "one --data_seed."
        )
    for line in unpaired:
        log.warning(line)
    return pairs


def compare(a: Evidence, b: Evidence) -> dict[str, dict]:
    found = {}
    for name, old in a.measures.items():
        new = b.measures.get(name)
        if new is None or getattr(old, "unit", None) != getattr(new, "unit", None):
            continue
        low, high, _, _, reason = old.interval_of_gain(new)  # type: ignore[arg-type]
        if low is None or high is None:
            verdict = f"no verdict: {reason}"
        elif low <= 0 <= high:
            verdict = "no clear difference"
        else:
            verdict = "B is better" if (high < 0) == lower_is_better(name) else "A is better"
        gain = {"difference": new.value - old.value, "low": low, "high": high}
        found[named(a.split, name)] = {"a": old.value, "b": new.value, **gain, "verdict": verdict}
    return found


def print_table(lines: list[list[object]]) -> None:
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
        print_table([list(header), *(left + right for left, right in zip(scores, said, strict=True))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("a", metavar="A", type=Path, help="one run's output folder")
    parser.add_argument("b", metavar="B", type=Path, help="the other's")
    parser.add_argument("--json", action="store_true", help="print only each difference and its interval")
    flags = parser.parse_args()
    pairs = paired_sets(flags.a, flags.b)
    found = {key: result for pair in pairs for key, result in compare(*pair).items()}
    if flags.json:
        gains = {key: {name: found[key][name] for name in ("difference", "low", "high")} for key in found}
        print(json.dumps(gains, indent=2))
        return
    lines: list[list[object]] = [["metric", "A", "B", "B - A", "95% interval", "verdict"]]
    for key, result in found.items():
        interval = "" if result["low"] is None else f"{result['low']:+.4g} to {result['high']:+.4g}"
        gain = f"{result['difference']:+.4g}"
        lines.append([key, result["a"], result["b"], gain, interval, result["verdict"]])
    print_table(lines)
    for pair in pairs:
        print_changes(*pair)


if __name__ == "__main__":
    cli.run(main)
