"""Which samples make each step, as a function of the seed and the position."""
