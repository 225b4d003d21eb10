"""The layouts in which speech corpora ship."""
