"""The ways of storing images that no other data shares."""
