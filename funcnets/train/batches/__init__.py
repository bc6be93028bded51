"""Takes batches from loaders, and reads them."""

from ._batch import Batch, Batches, Where, as_arguments, check_batches, fits_32_bits, show_place
from ._feed import Feed, Origin
from ._text import use_stand_ins, with_fewest_texts
