"""The cache folder: indexes, packs and remote bytes. All of it is disposable."""
