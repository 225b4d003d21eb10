"""Text and tokens, packed into rows for language models."""
