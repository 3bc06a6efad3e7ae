"""Numbers such as 3e-05 within bounds. llguidance leaves them out, and a model would be cut short at the 3."""

from collections import defaultdict

from tabby_core.api import JsonObject
from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.syntax.grammar.branches import is_within

_FAR = "(2[1-9]|[3-9][0-9]|[12][0-9][0-9])"  # 21 to 299
# Each entry is a range of exponents that is allowed or forbidden as one: its ends, and its spelling.
_EXPONENTS = [
    *((exponent, exponent, ("-" if exponent < 0 else r"\+?") + f"0?{abs(exponent)}") for exponent in range(-20, 21)),
    (-299, -21, f"-{_FAR}"),
    (21, 299, rf"\+?{_FAR}"),
]


def scientific_numbers(bounds: JsonObject) -> str:
    """Return the terminal for such numbers within the bounds, or the empty string if there are none."""
    return "" if "multipleOf" in bounds else _terminal(tuple(bounds.items()))


@scoped_lru_cache(1024)
def _terminal(bounds: tuple[tuple[str, float], ...]) -> str:
    """Return a regular expression that lists, for each sign and exponent, the first digits that are in bounds."""
    exponents_by_mantissa = defaultdict(list)
    for sign in ("", "-"):
        for lowest, highest, spelled in _EXPONENTS:
            # Whether each digit fits with these exponents. The list runs up to 10, which is the upper end for 9.x.
            fits = [
                all(is_within(float(f"{sign}{digit}e{exponent}"), dict(bounds)) for exponent in {lowest, highest})
                for digit in range(11)
            ]
            # If 3e5 fits, so does 3.0e5. If 4e5 fits too, then any digits may follow "3.".
            exact = "".join(str(digit) for digit in range(1, 10) if fits[digit])
            open_ended = "".join(digit for digit in exact if fits[int(digit) + 1])
            for digits, fraction in ((exact, "0"), (open_ended, "[0-9]")):
                if digits:
                    exponents_by_mantissa[rf"{sign}[{digits}](\.{fraction}{{1,20}})?"].append(spelled)
    options = [f"{mantissa}[eE]({'|'.join(exponents)})" for mantissa, exponents in exponents_by_mantissa.items()]
    return f"/{'|'.join(options)}/" if options else ""
