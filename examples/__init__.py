"""Small real models, one file each."""

if not __name__.startswith("feedline."):  # from the checkout, this would load second copies of the classes
    raise ImportError(f"Import feedline.{__name__}, not {__name__}.")
