"""The readers of annotations. Each gives `Annotated` images, of which `index.py` makes arrays."""
