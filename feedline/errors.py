"""The errors that a user can fix. The command line prints these without a traceback."""


class FeedlineError(Exception):
    """A problem whose message says what to do about it."""


class DataError(FeedlineError, ValueError):
    """A file or record is missing, damaged, or not what the arguments describe."""


class ConfigError(FeedlineError, ValueError):
    """An argument is out of range, or contradicts another argument or a checkpoint."""


class MissingExtraError(FeedlineError, ImportError):
    """An optional dependency is not installed."""
