"""From an opened dataset to the splits that loaders serve."""
