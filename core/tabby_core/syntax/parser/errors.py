"""The errors that the parser's readers raise among themselves. None of them leaves the parser."""


class BrokenSyntaxError(Exception):
    """The text does not follow the format, or ends too early.

    `cause` is a phrase for a person. `consumed` is how many characters the cursor has moved past the fault.
    """

    def __init__(self, cause: str, consumed: int = 0) -> None:
        self.cause = cause
        self.consumed = consumed


class AmbiguousTextError(BrokenSyntaxError):
    """A value has two readings. The text after the fault is still part of the call, so it must not become content."""
