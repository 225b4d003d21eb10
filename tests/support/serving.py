"""The contract's check of a processor, with children that start in a moment."""

from functools import partial

from feedline.testing import processors
from feedline.testing.processors import assert_same_bits, checkpoint_of, hidden

__all__ = ["assert_same_bits", "check_processor", "checkpoint_of", "hidden"]

check_processor = partial(processors.check_processor, start_method="forkserver")
