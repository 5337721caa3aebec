"""A Trainer's model card, and the upload of the model that it has saved."""

from concurrent.futures import Future
from typing import TYPE_CHECKING

from ...distributed import ranks
from ...reporting import card

if TYPE_CHECKING:
    from ..trainer import Trainer


def write_card(trainer: "Trainer", details: dict) -> str:
    """Write the card, with the `details` that the stock `create_model_card` takes, and return its text."""
    scores, shown = trainer.output.scores_for_card(trainer.state.log_history)
    model, tokenizer = trainer.model, trainer.processing_class
    text = card.write(trainer.args, model, tokenizer, scores, shown, trainer.hub_model_id, details)
    trainer.output.write_model_card(text)
    return text


def push(trainer: "Trainer", message: str | None, details: dict, **where: str | None) -> Future | None:
    """Start the upload of the saved model and a new card, on rank 0."""
    if ranks.rank() != 0:
        return None
    trainer.notify("on_push_begin")
    files, text = trainer.checkpointer.model_files or [], write_card(trainer, details)
    return trainer.publisher.push(files, text, message, repo_id=trainer.hub_model_id, **where)
