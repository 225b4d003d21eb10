"""Evaluation's preprocessing, apart from the data."""
