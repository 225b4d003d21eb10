"""The sample stage: `augment` and `eval_augment`, which change one sample at a time and move its targets with it."""
