"""Refusing images that do not fit the other splits, or the run that a checkpoint continues."""

from feedline.datamodules.images.decoding import DecodedImages
from feedline.errors import ConfigError, DataError


def refuse_fuller_images(images: DecodedImages) -> None:
    """Refuses to resume a run from when files were cut to 8 bits, three bands and one page, if these hold more."""
    if images.has_bands or (images.has_float_pixels and not images.has_raw_pixels):
        raise ConfigError(
            "Training cannot continue where it stopped. The checkpoint is older than the rule for 'deep images', "
            f"which keeps every level, band and page of {images.origin}. Start a new run from the weights alone, with "
            "the model's load_from_checkpoint."
        )


def refuse_unlike_images(first: DecodedImages, images: DecodedImages) -> None:
    """Refuses a split whose scale or channels are not those of the first that was opened."""
    if first.has_float_files != images.has_float_files and not (first.has_raw_pixels or images.has_raw_pixels):
        raise DataError(
            f"The images of {images.origin} hold {images.depth.in_words}, and those of {first.origin} "
            f"{first.depth.in_words}. The two have no common scale, so save both alike."
        )
    if first.channels != images.channels:
        raise DataError(
            f"{images.origin} has {images.channels} channel(s), and {first.origin} has "
            f"{first.channels}. For grey and colour files, set channels=3 or channels=1. Others need the same bands."
        )
