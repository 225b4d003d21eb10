"""Where bytes or columns lie."""
