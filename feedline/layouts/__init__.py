"""Which keys make a sample, and what is known of it without decoding it."""
