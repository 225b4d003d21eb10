"""Decoding only a box of a JPEG, to the very pixels that decoding all of it gives."""
