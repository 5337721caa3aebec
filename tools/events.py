"""Reading a run's TensorBoard files back."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def read_events(output_dir: Path) -> dict[str, list[tuple[int, Any]]]:
    """For each tag, every (step, number or text) that was written, with nothing purged or sampled."""
    points = defaultdict(list)
    for path in sorted(output_dir.rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                text = value.tensor.string_val
                points[value.tag].append((event.step, text[0].decode() if text else value.simple_value))
    return dict(points)
