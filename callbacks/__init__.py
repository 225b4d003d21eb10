"""Callbacks that count in optimizer steps. They work with any LightningModule."""

if not __name__.startswith("feedline."):  # from the checkout, this would load second copies of the classes
    raise ImportError(f"Import feedline.{__name__}, not {__name__}.")

from feedline.callbacks.cadence import Cadence
from feedline.callbacks.empty_cache import EmptyCacheEvery
from feedline.callbacks.graceful_stop import GracefulStop
from feedline.callbacks.random_state import RandomState
from feedline.callbacks.replay.callback import ReplayBuffer
from feedline.callbacks.summary import SummarizeEvery
from feedline.callbacks.testing import TestEvery
from feedline.callbacks.validation import ValidateEvery
from feedline.callbacks.visualization import VisualizeEvery
from feedline.predictions.writer import PredictionWriter

__all__ = [
    "Cadence",
    "EmptyCacheEvery",
    "GracefulStop",
    "PredictionWriter",
    "RandomState",
    "ReplayBuffer",
    "SummarizeEvery",
    "TestEvery",
    "ValidateEvery",
    "VisualizeEvery",
]
