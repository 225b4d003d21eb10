"""Lightning DataModules that read research data in place, fast, and resume exactly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.errors import ConfigError, DataError, FeedlineError, StorageError, WorkerError

if TYPE_CHECKING:
    from feedline.collates import merge_batches, pad_collate, ragged_collate
    from feedline.datamodule import DataModule
    from feedline.dataset import BatchDataset
    from feedline.datasets.records import RecordsDataset
    from feedline.delivery.repeats import is_repeat
    from feedline.draws import Draws
    from feedline.layouts.records import Records
    from feedline.layouts.schema import Schema
    from feedline.ragged import Ragged
    from feedline.samples.whole import WholeSample
    from feedline.serving.loading import load_processor
    from feedline.serving.processor import Processor

__all__ = [
    "BatchDataset",
    "ConfigError",
    "DataError",
    "DataModule",
    "Draws",
    "FeedlineError",
    "Processor",
    "Ragged",
    "Records",
    "RecordsDataset",
    "Schema",
    "StorageError",
    "WholeSample",
    "WorkerError",
    "is_repeat",
    "load_processor",
    "merge_batches",
    "pad_collate",
    "ragged_collate",
]

# Imported on first use, as torch and Lightning take seconds to load.
_MODULE_OF = {
    "BatchDataset": "dataset",
    "DataModule": "datamodule",
    "Draws": "draws",
    "Processor": "serving.processor",
    "Ragged": "ragged",
    "Records": "layouts.records",
    "RecordsDataset": "datasets.records",
    "Schema": "layouts.schema",
    "WholeSample": "samples.whole",
    "is_repeat": "delivery.repeats",
    "load_processor": "serving.loading",
    "merge_batches": "collates",
    "pad_collate": "collates",
    "ragged_collate": "collates",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(import_module(f"feedline.{_MODULE_OF[name]}"), name)
