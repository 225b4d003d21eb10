"""A DataModule of bare numbers, and the samples that it selects and draws."""

from hypothesis import strategies as st

from feedline.datamodules import DatasetDataModule

SEEDS = st.integers(0, 2**32)


def numbers(size=None, **options):
    """A DataModule whose samples are their positions."""
    fields = {name: options.pop(name) for name in ("label", "speaker") if name in options}
    size = size or len(next(iter(fields.values())))
    return DatasetDataModule(train=range(size), fields=fields, num_workers=0, **options)
