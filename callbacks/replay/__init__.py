"""Training on a model's own unfinished outputs."""
