"""Getting a Trainer's model ready: the probes, compilation, the ranks' agreement, and DDP or FSDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from transformers import PreTrainedModel
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from ... import anatomy, devices, lora, precision, private, remembered
from ...collate import Inputs
from ...console import log
from ...data.rows import first_of
from ...distributed import ranks
from ...storage import weights
from .. import agreement, kernels, preparation, probes
from ..sparse_attention import keep_sparse_attention

if TYPE_CHECKING:
    from ..trainer import Trainer

GRAPHS = {"reduce-overhead", "max-autotune", "cudagraphs"}  # the modes and the backend that record them


def adopt_model(trainer: "Trainer") -> None:
    """Probe and compile a new model, whether it will train or only be scored."""
    model, args, tokenizer, passes = trainer.model, trainer.args, trainer.processing_class, trainer.passes
    if args.merge_adapter:
        lora.require_mergeable(weights.unwrap(model), tokenizer)
    if trainer.optimizer is not None or not trainer.is_fsdp_enabled:  # an optimiser must keep its weights
        precision.settle(model)
    if trainer.train_dataset is not None and precision.keep_small_updates(model, args):
        log.info(
            "The trained weights are made float32, or small updates would be lost. --pure_bf16 leaves them."
        )
    if devices.is_cpu(args.device) and not trainer.is_fsdp_enabled:
        weights.align(model)
    compiled_by = args.torch_compile_mode, args.torch_compile_backend
    passes.records_graphs = args.torch_compile and not GRAPHS.isdisjoint(compiled_by)
    passes.is_compiled = args.torch_compile or any(
        hasattr(part, private.COMPILED) for part in model.modules()
    )
    with trainer.probing():
        kernels.choose(model, args.use_kernels)
        kernels.use_faster_equals(model)
        if not trainer.predicts_next_token:  # there, padding comes after all that is scored
            data = trainer.train_dataset, trainer.eval_dataset
            preparation.share_padding_token(model, tokenizer, trainer.data_collator, data)
            keep_sparse_attention(model)
            side = getattr(tokenizer, "padding_side", "right")
            passes.traits = probes.find_traits(model, side)
            loaded = getattr(tokenizer, remembered.AS_LOADED, {}).get("padding_side", side)
            if loaded != side and not probes.find_traits(model, loaded).takes_padding:
                remembered.serve_on_own_side(tokenizer)
        elif isinstance(inner := weights.core(model), PreTrainedModel):
            passes.traits = probes.Traits(longest_short_row=anatomy.rope_switch(inner.config))
        passes.choose(
            model, bool(trainer.claim("takes_flat_passes")), bool(trainer.claim("loss_is_plain_mean"))
        )
    if args.torch_compile and not hasattr(model, private.COMPILED):
        model.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
    if trainer.is_fsdp_enabled:
        preparation.choose_fsdp_units(weights.core(model), trainer.accelerator.state.fsdp_plugin)


def agree_on_model(trainer: "Trainer") -> str:
    """Compare the ranks' settings and, once, their models. Returns the digest of the weights."""
    agreement.on_settings(trainer.args)
    if trainer.output.model_digest is None:
        trainer.output.model_digest, passes = agreement.on_model(trainer.model), trainer.passes
        passes.traits = ranks.gather(passes.traits)[0]
        if not trainer.is_prepared:
            _try_loss(trainer)
        layouts, couplings = zip(*ranks.gather((passes.layout, passes.couples_rows)), strict=True)
        passes.layout, passes.couples_rows = min(layouts), any(couplings)
    return trainer.output.model_digest


def sample(trainer: "Trainer") -> tuple[list[dict], Callable[[list[dict]], Inputs]]:
    """A few short rows of the data that can share a batch, if it has them at hand, and what collates them."""
    data = first_of(trainer.eval_dataset) if trainer.train_dataset is None else trainer.train_dataset
    data, maker = trainer.loaders.prepare([] if data is None else data)
    rows = probes.sample_of(data, trainer.label_names, may_cut=trainer.predicts_next_token)
    return rows if trainer.passes.traits.can_share(rows) else rows[:1], maker.collate


def _try_loss(trainer: "Trainer") -> None:
    rows, collate = sample(trainer)

    def summed_loss(rows: list[dict], is_flat: bool) -> torch.Tensor:
        inputs = trainer.passes.move(collate(rows), least_saving=1 if is_flat else None)
        model = trainer.model_for(trainer.model, inputs)
        loss = trainer.compute_loss(model, inputs, num_items_in_batch=trainer.divisor(inputs))
        return loss * trainer.count_targets(inputs)

    if rows:
        will_train = trainer.train_dataset is not None
        with trainer.probing():
            trainer.check_loss(probes.LossTrial(trainer.model, summed_loss, rows, will_train))


@contextmanager
def wrapped(trainer: "Trainer", steps: int) -> Iterator[None]:
    """Give the Trainer a wrapped model, an optimiser and a scheduler."""
    args, accelerator = trainer.args, trainer.accelerator
    if ranks.launched() and not trainer.is_fsdp_enabled and args.ddp_find_unused_parameters is None:
        # DDP fails on a weight that a pass left unused unless it searches for those, which takes time. The
        # search cannot see into reentrant checkpoints.
        is_reentrant = cast(dict, args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        with trainer.probing():
            search = not is_reentrant and not all(ranks.gather(probes.uses_every_weight(trainer.model)))
        accelerator.ddp_handler.find_unused_parameters = search
    tokenizer = trainer.processing_class
    preparation.apply_extras(trainer.model, args, tokenizer, trainer.passes.traits.takes_batches)
    accelerator.free_memory()
    weights.reshard(trainer.model)
    if precision.pending_types(trainer.model):
        preparation.prepare_for_evaluation(trainer.model, accelerator, is_sharded=True)
    trainer.create_optimizer()
    if trainer.model_wrapped is trainer.model:
        with preparation.keeping_ties(trainer.model if trainer.is_fsdp_enabled else None):
            trainer.model_wrapped, trainer.optimizer = accelerator.prepare(trainer.model, trainer.optimizer)
    else:  # it has trained before
        trainer.optimizer = accelerator.prepare(trainer.optimizer)
    if trainer.is_fsdp_enabled:
        trainer.model = trainer.model_wrapped
        preparation.let_fsdp_generate(trainer.model)
    if private.made_its_scheduler(trainer):
        trainer.lr_scheduler = None  # it was for another number of steps
    trainer.create_scheduler(num_training_steps=steps)
    for part in ("model", "optimizer", "lr_scheduler"):
        setattr(trainer.callback_handler, part, getattr(trainer, part))

    noise = trainer.neftune_noise_alpha
    hook = None if noise is None else activate_neftune(trainer.model, noise, accelerator)
    trainer.is_prepared = trainer.is_in_train = True
    try:
        yield
    finally:
        trainer.is_in_train = False
        if hook is not None:
            deactivate_neftune(trainer.model, hook, accelerator)
