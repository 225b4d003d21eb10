"""The processor of speech: its settings, the values that it is given, and its way to a batch."""
