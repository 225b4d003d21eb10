"""The ways of storing samples that every kind of data shares: folders, listed files, shards and tables."""
