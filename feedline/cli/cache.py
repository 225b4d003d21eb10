"""`feedline cache`: list and remove packs, indexes and kept remote bytes."""

import argparse
from pathlib import Path

from feedline.errors import ConfigError, amount
from feedline.media import as_text
from feedline.storage.cache.indexes import cache_root
from feedline.storage.cache.items import Item, cache_items, remove_unless_used


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"feedline {command}", description="List or remove what Feedline keeps. All of it rebuilds itself."
    )
    parser.add_argument("action", nargs="?", choices=["list", "remove"], default="list")
    parser.add_argument("words", nargs="*", metavar="WORD", help="only items with one of these in their line")
    parser.add_argument("--all", action="store_true", help="remove everything")
    parser.add_argument("--cache_dir", type=Path, help="the DataModule's argument of that name")
    options = parser.parse_intermixed_args(arguments)
    if options.action == "remove" and options.all == bool(options.words):
        raise ConfigError("Say what to remove: part of an item's name, kind or source, or else --all.")

    root = cache_root(options.cache_dir)
    items = [item for item in cache_items(root) if not options.words or _matches(item, options.words)]
    if options.action == "remove":
        in_use = [item for item in items if not remove_unless_used(item.path)]
        for item in in_use:
            print(f"Kept, as it is in use or read-only: {item.path.name}")
        items = [item for item in items if item not in in_use]
    for item in sorted(items, key=lambda item: -item.size):
        print(f"{amount(item.size):>14}  {item.kind:<12}  {item.path.name}  {as_text(item.source)!r}")
    total = f"{len(items):,} item(s) of {amount(sum(item.size for item in items))}"
    print(f"Removed {total} from {as_text(root)}." if options.action == "remove" else f"{total} in {as_text(root)}.")


def _matches(item: Item, words: list[str]) -> bool:
    return any(
        word.casefold() in text.casefold() for word in words for text in (item.kind, item.path.name, item.source)
    )
