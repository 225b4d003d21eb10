"""One DataModule for each kind of data."""

if not __name__.startswith("feedline."):  # from the checkout, this would load second copies of the classes
    raise ImportError(f"Import feedline.{__name__}, not {__name__}.")

from feedline.datamodules.combined import CombinedDataModule
from feedline.datamodules.detection.datamodule import DetectionDataModule
from feedline.datamodules.episodes.datamodule import EpisodeDataModule
from feedline.datamodules.generic import DatasetDataModule
from feedline.datamodules.images.datamodule import ImageDataModule
from feedline.datamodules.images.presets import CIFAR10DataModule, LMDBDataModule
from feedline.datamodules.point_clouds.datamodule import PointCloudDataModule
from feedline.datamodules.scenes.datamodule import SceneDataModule, ScenePairDataModule
from feedline.datamodules.sequences.datamodule import SequenceDataModule
from feedline.datamodules.sequences.features import Feature
from feedline.datamodules.sequences.sound.augmentations import AddNoise, Reverb
from feedline.datamodules.sequences.sound.log_mel import LogMel
from feedline.datamodules.sequences.sound.spec_augment import SpecAugment
from feedline.datamodules.text.datamodule import TextDataModule
from feedline.datamodules.trajectories.datamodule import TrajectoryDataModule
from feedline.datamodules.video.datamodule import VideoDataModule
from feedline.datamodules.voxels.datamodule import VoxelDataModule

__all__ = [
    "AddNoise",
    "CIFAR10DataModule",
    "CombinedDataModule",
    "DatasetDataModule",
    "DetectionDataModule",
    "EpisodeDataModule",
    "Feature",
    "ImageDataModule",
    "LMDBDataModule",
    "LogMel",
    "PointCloudDataModule",
    "Reverb",
    "SceneDataModule",
    "ScenePairDataModule",
    "SequenceDataModule",
    "SpecAugment",
    "TextDataModule",
    "TrajectoryDataModule",
    "VideoDataModule",
    "VoxelDataModule",
]
