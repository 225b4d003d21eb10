"""The part of a DataModule that gives its evaluation preprocessing away."""

from feedline.datamodule.meaning import KeepsMeaning


class GivesProcessor(KeepsMeaning):
    """A DataModule whose preprocessing can be used without its data."""
