"""Ask the folder: a run fails unless the model that it has saved answers as the one in memory does."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from ...collate import to_device
from ...console import log, tell
from ...display import CAVEAT, first_few
from ...distributed import ranks
from ...errors import UserError
from ...storage import owned, weights
from ..probes import folder, trial
from . import setup

if TYPE_CHECKING:
    from ..trainer import Trainer

ADVICE = (
    "If the script changes the model, make that change in a subclass of its class. To keep such a folder "
    "anyway, add --check_saved_model false."
)


def _applies(trainer: "Trainer") -> bool:
    """A stranger can load only a transformers model, or an adapter of one."""
    model = weights.unwrap(trainer.model)
    return trainer.args.check_saved_model and (isinstance(model, PreTrainedModel) or weights.is_peft(model))


def rehearse(trainer: "Trainer") -> None:
    """Find before the first step what would spoil the last save."""
    trainer.checkpointer.rehearse(trainer.parts)
    if _applies(trainer):
        ours, theirs = (weights.shapes(one) for one in (trainer.model, weights.empty_twin(trainer.model)))
        if odd := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise UserError(f"The model's class would not load its {first_few(odd, 4)}. {ADVICE}")


def check(trainer: "Trainer") -> None:
    """Load what has just been saved, as its card says, and compare it on a few rows. All ranks call it."""
    if not _applies(trainer):
        return
    args, model, inner = trainer.args, weights.unwrap(trainer.model), weights.core(trainer.model)
    rows, collate = setup.sample(trainer)
    inputs = collate(rows) if rows else {"input_ids": trial.made_up_row(inner)}
    inputs = to_device(trainer.model_inputs(inputs), args.device)
    with trainer.probing():
        expected = folder.answer(model, inputs)
    weights.reshard(model)
    is_rough = inner.dtype.itemsize < 4 or (trainer.is_fsdp_enabled and args.mixed_precision != "no")
    is_rounded = args.save_dtype in ("bfloat16", "float16")
    places = {args.output_path: model} if trainer.checkpointer.model_files is not None else {}
    places |= {args.output_path / owned.MERGED: inner} if args.merge_adapter else {}
    with ranks.patiently():
        for place, like in places.items() if trainer.checkpointer.is_writer else ():
            with weights.making_room(model, args.output_path):
                gap = folder.gap_of(place, like, trainer.processing_class, inputs, expected)
            if isinstance(gap, float) and gap > (
                folder.ROUGH_TOLERANCE if is_rough or is_rounded else folder.TOLERANCE
            ):
                gap = (
                    f"its outputs differ by {gap:.2%}"
                    + f", perhaps by --save_dtype {args.save_dtype}" * is_rounded
                )
            if isinstance(gap, str):
                raise UserError(f"{place} is not the model that was scored: {gap}. {ADVICE}")
            if is_rounded and gap > folder.TOLERANCE:
                moved = f"gives outputs that differ by {gap:.2%} of their spread"
                tell(f"{CAVEAT}Saved in {args.save_dtype}, {place} {moved}.")
            else:
                log.info(f"Loaded {place} again: it answers as the model in memory does.")
