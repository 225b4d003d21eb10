"""Small real models, one file each."""
