"""Variable-length speech: audio and features in parallel folders."""
