"""Scenes as sets of objects: labelled examples, same/different pairs, and pictures of them."""

from feedline.datamodules.scenes.generation import generate_configurations, generate_scenes
from feedline.datamodules.scenes.objects import Configurations, Scenes
from feedline.datamodules.scenes.readers import read_scenes
from feedline.datamodules.scenes.writers import write_scenes

__all__ = ["Configurations", "Scenes", "generate_configurations", "generate_scenes", "read_scenes", "write_scenes"]
