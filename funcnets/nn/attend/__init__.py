"""The arithmetic of attention, and its caches."""

from ._arguments import checked_lengths, misshapen, per_logit, per_token
from ._cache import CrossCache, KVCache, check_fits
from ._decoding import attend_with_cache, without_padding
from ._kernels import Operands, attend, one_batch_axis
from ._logits import Reach
from ._rotary import checked_frequencies, rotate
