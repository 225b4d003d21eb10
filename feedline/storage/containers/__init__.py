"""The kinds of place that hold samples: folders, archives, databases, tables and files of arrays."""
