"""What a resume needs beside the weights, the optimiser and transformers' own TrainerState."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..storage.identity import Identity


@dataclass
class RunState:
    """Each checkpoint's index holds these fields, so that losses and the runtime cover the whole run."""

    identity: Identity = field(default_factory=dict)
    runtime: float = 0.0  # seconds, in the launches before this one
    logged_loss: float = 0.0  # the sum over the steps up to `last_logged_step`
    unlogged_loss: float = 0.0  # and over those after it
    last_logged_step: int = 0
    uncounted_steps: int = 0  # those before another program's checkpoint, whose losses we never saw
    stopped_early_in: int | None = None  # the run's length, if this step was its last
    evaluation_due: bool = False  # a signal cut this step's evaluation short
    stream_position: Sequence | None = None  # of the last step's rows
    saved_at: float = 0.0  # a resumed run drops what TensorBoard got after this time

    def __post_init__(self) -> None:
        self.started_at = time.time() - self.runtime

    @classmethod
    def from_index(cls, index: Mapping) -> "RunState":
        return cls(**{one.name: index[one.name] for one in dataclasses.fields(cls) if one.name in index})

    def to_index(self) -> dict[str, object]:
        now = time.time()
        return dataclasses.asdict(self) | {"runtime": now - self.started_at, "saved_at": now}

    def take_loss_to_log(self, step: int) -> float:
        """The mean loss of the steps since the last log."""
        mean = self.unlogged_loss / (step - self.last_logged_step)
        self.logged_loss += self.unlogged_loss
        self.unlogged_loss, self.last_logged_step = 0.0, step
        return mean
