"""Several DataModules as one."""

from feedline.datamodules.combined.datamodule import CombinedDataModule

__all__ = ["CombinedDataModule"]
