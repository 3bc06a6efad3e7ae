"""The formatter that the command line gives the log. The server sets its style from the config."""

from tabby_core.runtime.logs import LogFormatter

__all__ = ["LogFormatter"]
