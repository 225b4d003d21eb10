"""Helpers for the tests. None uses Feedline to compute an expected value."""
