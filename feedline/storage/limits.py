"""How far stored bytes may swell. Media hardly compress, tables do tenfold, and a bomb does a thousandfold."""

from feedline.errors import UnsupportedError, amount

MOST_RATIO, ALWAYS_ALLOWED_BYTES, MOST_PART_BYTES = 200, 2**28, 2**32
MOST_ROWS_A_BYTE, ALWAYS_ALLOWED_ROWS = 8, 2**21


def most_unpacked(stored_bytes: int, ceiling: int = MOST_PART_BYTES) -> int:
    return min(max(MOST_RATIO * stored_bytes, ALWAYS_ALLOWED_BYTES), ceiling)


def check_unpacked(what: str, size: float, stored_bytes: int, ceiling: int = MOST_PART_BYTES) -> None:
    most = most_unpacked(stored_bytes, ceiling)
    if size > most:
        raise UnsupportedError(
            f"{what} that unpacks to more than {amount(most)}, the limit for {amount(stored_bytes)} stored. Store it "
            "in smaller parts, or without compression"
        )


def check_rows(rows: int, stored_bytes: int) -> None:
    most = max(MOST_ROWS_A_BYTE * stored_bytes, ALWAYS_ALLOWED_ROWS)
    if rows > most:
        raise UnsupportedError(f"it counts {rows:,} rows, above the limit of {most:,} for {amount(stored_bytes)}")
