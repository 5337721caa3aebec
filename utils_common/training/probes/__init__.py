"""Ask the model: a few made-up rows show what no list of model types would keep true."""

from .flat_passes import shares_prefixes, try_attention, try_flat_passes
from .language import has_plain_head, sees_the_future, ways_to_generate
from .loss import LossTrial, sample_of
from .padding import Traits, find_traits
from .trial import visiting
from .unused_weights import uses_every_weight
