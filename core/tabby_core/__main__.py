"""Lets `python -m tabby_core` stand for the `tabby-core` command."""

from tabby_core.cli import main

if __name__ == "__main__":  # tensor parallelism starts processes that import this module again
    main()
