"""Small helpers that know nothing of data."""
