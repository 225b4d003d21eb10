"""From what `predict_step` returns to a file with one row for each sample."""
