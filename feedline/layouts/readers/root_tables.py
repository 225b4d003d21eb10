"""A table in a root that describes the files of the split folders beside it."""

import numpy as np

from feedline.layouts.completing import completed
from feedline.layouts.readers import listed
from feedline.layouts.readers.folders import folders_are_classes
from feedline.layouts.records import Records
from feedline.layouts.schema import Request
from feedline.storage.listing import Listing


def described_by_root(folder: Records, root: Listing, request: Request) -> Records | None:
    """A split folder's files as the root's table lists them, as in Kaggle's train.csv. None if it lists none."""
    if not folder.is_plain or not _lacks_columns(folder, request):
        return None
    prefix = folder.prefix.removeprefix(root.prefix)
    own_table = f"{prefix.rstrip('/')}.csv"
    table = root.file(own_table) if own_table in root.names() else listed.table_in(root)
    if table is None:
        return None
    try:
        records = request.schema.open_path(table, request) if request.schema.paths_start_anywhere else None
        if records is None:
            records = listed.open_table(table, request, root)
    except listed.UnrelatedTableError:
        return None
    is_inside = records.shared_with(folder)
    if not records.files or not is_inside.any():
        return None
    for row in records.flaws:  # a file that is missing from this folder
        is_inside[row] |= table.name == own_table or records.names[row].startswith(prefix)
    records.unread = dict(folder.unread)
    for row in np.flatnonzero(~folder.shared_with(records)).tolist():
        fix = "Add one, or move the file away"
        records.unread[folder.names[row]] = f"{folder.describe(row)} has no row in {table.name}. {fix}."
    records.rules.add("tables")
    records.split_name = prefix
    return completed(records, request, np.flatnonzero(is_inside))


def _lacks_columns(folder: Records, request: Request) -> bool:
    """Whether the folder alone gives less than is wanted. Its class folders and its own sidecars come first."""
    given = {*folder.cells, *folder.fields, *folder.files}
    if any(name and key not in given for key, name in request.named.items()):
        return True
    if request.schema.class_folders:
        return folders_are_classes(request) and folder.labels is None and len(given) == 1
    return not folder.cells
