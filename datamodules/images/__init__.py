"""Images in LMDB databases: Caffe, LSUN, folder2lmdb and text recognition."""
