"""Ask the model: a few made-up rows show what no list of model types would keep true."""

from .flat_passes import try_attention, try_flat_passes
from .language import generates_with_padding, has_plain_head, sees_the_future
from .loss import LossTrial, sample_of
from .padding import Traits, find_traits
from .trial import visiting
from .unused_weights import uses_every_weight
