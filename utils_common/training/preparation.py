"""Getting a model ready to run: compilation, mixed precision, DDP, FSDP and the stock Trainer's extras."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, cast

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import AutocastKwargs, DistributedType, FullyShardedDataParallelPlugin
from transformers.debug_utils import DebugOption, DebugUnderflowOverflow
from transformers.integrations.liger import apply_liger_kernel
from transformers.integrations.neftune import activate_neftune, deactivate_neftune
from transformers.trainer_utils import align_special_tokens

from .. import anatomy, devices, lora, private
from ..batching import flat
from ..collate import PadCollator
from ..console import log
from ..data import rows
from ..distributed import ranks
from ..errors import UserError
from ..storage import weights
from . import feeding, kernels, probes
from .sparse_attention import keep_sparse_attention

if TYPE_CHECKING:
    from .trainer import Trainer

GRAPH_MODES = ("reduce-overhead", "max-autotune")  # the modes of compilation that record CUDA graphs


class Preparation:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.args = trainer, trainer.args
        self.done = False  # whether accelerate has had the model
        self.traits = probes.Traits()

    def adopt_model(self) -> None:
        """What each new model needs, whether it will train or only be scored."""
        trainer, args, passes = self.trainer, self.args, self.trainer.passes
        if args.merge_adapter:
            lora.require_mergeable(weights.unwrap(trainer.model), trainer.processing_class)
        if devices.is_cpu(args.device):
            weights.align(trainer.model)
        passes.records_graphs = args.torch_compile and (
            args.torch_compile_mode in GRAPH_MODES or args.torch_compile_backend == "cudagraphs"
        )
        with self.as_in_the_run():
            self._probe()
        if args.torch_compile and not hasattr(trainer.model, private.COMPILED):
            trainer.model.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        passes.is_compiled = trainer.is_compiled
        if trainer.is_fsdp_enabled:
            self._choose_fsdp_units()

    @contextmanager
    def as_in_the_run(self) -> Iterator[None]:
        """For probes: the model on the run's device and under its autocast, before accelerate has had it."""
        autocast = self.trainer.accelerator.autocast(
            AutocastKwargs(cache_enabled=False)
        )  # no copy of each weight
        with probes.visiting(self.trainer.model, self.args.device), autocast:
            yield

    def _probe(self) -> None:
        trainer, passes, inner = self.trainer, self.trainer.passes, weights.core(self.trainer.model)
        kernels.choose(inner, self.args.use_kernels)
        if not trainer.predicts_next_token:  # there, padding comes after all that is scored
            self._share_padding_token()
            keep_sparse_attention(trainer.model)
            side = getattr(trainer.processing_class, "padding_side", "right")
            self.traits = probes.find_traits(trainer.model, side)
        # Each size of a flat pass would be a further graph.
        may_be_flat = self.traits == probes.Traits() and not passes.records_graphs
        passes.is_flat = bool(
            may_be_flat
            and feeding.claim(trainer, "takes_flat_passes")
            and probes.try_flat_passes(trainer.model)
        )
        if not devices.is_cpu(self.args.device):
            if passes.is_flat:
                passes.least_padding = flat.least_padding_on_a_gpu(inner)
            elif anatomy.has_grouped_queries(inner):
                probes.try_attention(trainer.model)

    def _choose_fsdp_units(self) -> None:
        """Shard layer by layer. accelerate shards the token embedding itself, and fails to do so twice."""
        plugin, model = self.trainer.accelerator.state.fsdp_plugin, weights.core(self.trainer.model)
        if plugin.transformer_cls_names_to_wrap is None and (layers := private.layer_class_names(model)):
            embedding = model.get_input_embeddings()
            units = {type(part).__name__ for part in model.modules() if embedding not in part.modules()}
            plugin.transformer_cls_names_to_wrap = sorted(units.intersection(layers))

    def _share_padding_token(self) -> None:
        """A decoder finds a row's end by the padding token, here and wherever the saved model goes."""
        tokenizer, collator = self.trainer.processing_class, self.trainer.data_collator
        config = getattr(weights.core(self.trainer.model), "config", None)
        if not isinstance(collator, PadCollator) or not isinstance(
            tokenizer, transformers.PreTrainedTokenizerBase
        ):
            return
        token = collator.pad_token_id
        if getattr(config, "pad_token_id", token) is None and token == tokenizer.eos_token_id:
            # It would take a text's own last token for padding. With no padding token, rows go one by one.
            data = (self.trainer.train_dataset, self.trainer.eval_dataset)
            if data[0] is None or any(rows.some_row_ends_in(part, token) for part in data):
                return
        if tokenizer.pad_token_id is None and token in tokenizer.all_special_ids:
            tokenizer.pad_token_id = token
        if config is not None and tokenizer.pad_token_id == token:
            config.pad_token_id = config.get_text_config().pad_token_id = token

    @contextmanager
    def for_training(self, steps: int) -> Iterator[None]:
        """Inside the block, the Trainer has a wrapped model, an optimiser and a scheduler."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        self._decide_on_search()
        self._apply_extras()
        accelerator.free_memory()
        weights.reshard(trainer.model)
        trainer.create_optimizer()
        if trainer.model_wrapped is trainer.model:
            trainer.model_wrapped, trainer.optimizer = accelerator.prepare(trainer.model, trainer.optimizer)
        else:  # it has trained before
            trainer.optimizer = accelerator.prepare(trainer.optimizer)
        if trainer.is_fsdp_enabled:
            trainer.model = trainer.model_wrapped
            self._let_fsdp_generate()
        if private.made_its_scheduler(trainer):
            trainer.lr_scheduler = None  # it was for another number of steps
        trainer.create_scheduler(num_training_steps=steps)
        for part in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, part, getattr(trainer, part))

        noise = trainer.neftune_noise_alpha
        hook = None if noise is None else activate_neftune(trainer.model, noise, accelerator)
        self.done = trainer.is_in_train = True
        try:
            yield
        finally:
            trainer.is_in_train = False
            if hook is not None:
                deactivate_neftune(trainer.model, hook, accelerator)

    def _let_fsdp_generate(self) -> None:
        if hasattr(self.trainer.model, "generate"):
            torch.distributed.fsdp.register_fsdp_forward_method(self.trainer.model, "generate")

    def renew_model(self) -> None:
        """With `model_init`, each training starts from a new model."""
        trainer = self.trainer
        transformers.set_seed(self.args.seed)
        trainer.model = trainer.model_wrapped = trainer.call_model_init()
        trainer.optimizer = trainer.lr_scheduler = None
        if trainer.place_model_on_device:
            trainer.model.to(self.args.device)
        self.adopt_model()

    def _decide_on_search(self) -> None:
        """DDP fails on a weight that a pass left unused, unless it searches for those, which takes time."""
        trainer, args = self.trainer, self.args
        if ranks.world_size() == 1 or trainer.is_fsdp_enabled or args.ddp_find_unused_parameters is not None:
            return
        # The search cannot see into reentrant checkpoints.
        is_reentrant = cast(dict, args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        with self.as_in_the_run():
            search = not is_reentrant and not all(ranks.gather(probes.uses_every_weight(trainer.model)))
        trainer.accelerator.ddp_handler.find_unused_parameters = search

    def _apply_extras(self) -> None:
        model, args = cast(transformers.PreTrainedModel, self.trainer.model), self.args
        if args.use_liger_kernel:
            apply_liger_kernel(model, args.liger_kernel_config)
        if args.activation_checkpointing:
            if not getattr(model, "supports_gradient_checkpointing", True):
                raise UserError(
                    f"{type(weights.core(model)).__name__} has no gradient checkpointing. Leave that flag "
                    "out."
                )
            options = dict(cast(dict, args.activation_checkpointing_kwargs or {}))
            own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
            # Models with code of their own may know it only by its former name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)(options or None, **own)
        processors = transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
        if isinstance(self.trainer.processing_class, processors) and hasattr(model, "config"):
            align_special_tokens(model, self.trainer.processing_class)
            if not self.traits.takes_batches:
                model.config.get_text_config().pad_token_id = None  # see _share_padding_token
        if DebugOption.UNDERFLOW_OVERFLOW in args.debug:
            DebugUnderflowOverflow(model)

    def check_flat_loss(self) -> None:
        """Try the Trainer's own loss on two short rows of its data, before the model is wrapped."""
        trainer, passes = self.trainer, self.trainer.passes
        if not passes.is_flat or self.done or (batch := feeding.padded_sample(trainer)) is None:
            return

        def loss(is_flat: bool) -> torch.Tensor:
            inputs = passes.move(batch, least_padding=1 if is_flat else None)
            return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=trainer.divisor(inputs))

        with self.as_in_the_run():
            passes.is_flat = probes.loss_is_unchanged(trainer.model, loss)
        if not passes.is_flat:
            log.info("Passes: padded after all, as this loss comes out differently on flat ones")

    def describe_passes(self) -> str:
        passes = self.trainer.passes
        if not passes.is_flat:
            return "padded" if self.traits.takes_padding else "unpadded, as this model needs"
        if passes.least_padding > 1:
            return f"flat where that saves {passes.least_padding:,} tokens of padding, and otherwise padded"
        return "flat, on real tokens only"

    @contextmanager
    def for_evaluation(self) -> Iterator[torch.nn.Module]:
        """The model, with autocast and sharding but outside DDP, whose forward pass is a collective."""
        trainer = self.trainer
        if not self.done:
            if trainer.is_fsdp_enabled:
                trainer.accelerator.prepare(trainer.model)
                self._let_fsdp_generate()
            else:
                trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
            for model in (trainer.model, weights.unwrap(trainer.model)):
                private.forget_preparation(model)  # or a later train() would let the ranks drift apart
            self.done = True
        if trainer.run_state is not None:
            weights.share_buffers(trainer.model)
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()  # schedule-free optimisers keep two sets of weights
        with self._full_eval_precision():
            yield trainer.model.eval()
            weights.reshard(trainer.model)

    def _full_eval_precision(self) -> AbstractContextManager:
        args = self.args
        if self.trainer.is_in_train or not (args.fp16_full_eval or args.bf16_full_eval):
            return nullcontext()
        dtype = torch.float16 if args.fp16_full_eval else torch.bfloat16
        if self.trainer.is_fsdp_enabled:  # shards cannot change their type
            return torch.autocast(args.device.type, dtype)
        return weights.cast_for_a_while(self.trainer.model, dtype)


def insist_on_fsdp(trainer: "Trainer") -> None:
    """On CPUs accelerate falls back to DDP without a word, although FSDP2 works on gloo."""
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = (
        DistributedType.FSDP
    )  # the one renews the other
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    trainer.is_fsdp_enabled = True
