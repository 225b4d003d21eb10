"""The base of every Feedline DataModule."""

from feedline.datamodule.base import DataModule

__all__ = ["DataModule"]
