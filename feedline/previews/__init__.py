"""Pictures of batches, and media as files."""
