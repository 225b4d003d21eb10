"""RLBench keystep episodes: colour and point-cloud images from several cameras, with poses."""

from feedline.datamodules.episodes.episode import Episode
from feedline.datamodules.episodes.generation import generate_episodes
from feedline.datamodules.episodes.readers import read_episode
from feedline.datamodules.episodes.writer import write_episode

__all__ = ["Episode", "generate_episodes", "read_episode", "write_episode"]
