"""How far stored bytes may swell. Media hardly compress, and a bomb does a thousandfold."""

MOST_RATIO, ALWAYS_ALLOWED_BYTES = 200, 2**28


def most_unpacked(stored_bytes: int, ceiling: int) -> int:
    """The limit on what is unpacked from so many bytes."""
    return min(max(MOST_RATIO * stored_bytes, ALWAYS_ALLOWED_BYTES), ceiling)
