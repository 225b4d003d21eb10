"""URLs, and the requests that reach them."""
