"""Ask the model: a few made-up rows show what no list of model types would keep true."""

from .flat_passes import loss_is_unchanged, try_attention, try_flat_passes
from .language import generates_with_padding, has_plain_head, sees_the_future
from .padding import Traits, find_traits
from .trial import visiting
from .unused_weights import uses_every_weight

__all__ = [
    "Traits",
    "find_traits",
    "generates_with_padding",
    "has_plain_head",
    "loss_is_unchanged",
    "sees_the_future",
    "try_attention",
    "try_flat_passes",
    "uses_every_weight",
    "visiting",
]
