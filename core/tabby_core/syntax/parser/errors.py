"""The errors that the parser's readers raise among themselves. None of them leaves the parser."""


class BrokenSyntaxError(Exception):
    """The text does not follow the format, or ends too early."""

    def __init__(self, cause: str, consumed: int = 0) -> None:
        self.cause = cause  # a phrase for a person
        self.consumed = consumed  # how many characters the cursor has moved past the fault


class AmbiguousTextError(BrokenSyntaxError):
    """A value has two readings. The text after the fault is still part of the call, so it must not become content."""
