"""`feedline convert`: images into an LMDB."""
