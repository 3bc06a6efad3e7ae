"""Rules for the orders in which an object's members may come."""

from collections.abc import Sequence

from tabby_core.syntax.grammar.rules import EMPTY, Rules

_PARAMETER_BITS = 64  # llguidance lets a rule carry this much state
_COUNTER_BITS = 16
_TRACKED_MEMBERS = 4


def join_members(
    rules: Rules, members: Sequence[tuple[str, bool]], extra: str, separator: str, *, ordered: bool, strict: bool
) -> str:
    """Return the rule for these members. Each is a rule for a key and its value, with whether it is required.

    A member may occur once. Any number of `extra`, for free keys, may stand among them, or after them if `ordered`.
    """
    if ordered or not members:
        return _in_order(rules, members, extra, separator)
    required = [member for member, is_required in members if is_required]
    optional = [member for member, is_required in members if not is_required]
    if rules.portable:
        return _by_subsets(rules, required, optional, extra, separator)
    return _in_any_order(rules, required, optional, extra, separator, strict)


def _in_any_order(
    rules: Rules, required: list[str], optional: list[str], extra: str, separator: str, strict: bool
) -> str:
    """Return the rule for members in any order, with one of llguidance's parametric rules.

    A rule such as `r5::0x3` has a parameter, in which one bit records that a member has been written.

    There are only 64 bits, and required members get them first. An optional member without a bit may be repeated,
    which is still valid. Required members without a bit share a counter. With `strict` they must then come in their
    own order, as otherwise a repeated one could stand in for a missing one.

    In llguidance's syntax, `r5::_` is the rule with any parameter where it is defined, and passes the parameter on
    unchanged where it is used. `r5::set_bit(2)` and `r5::incr(...)` pass on a changed one. An option that ends in
    `%if condition` is allowed only while the parameter meets that condition. `[48:64]` is the number in the
    parameter's bits 48 to 63, which is the counter.
    """
    bits = _PARAMETER_BITS - _COUNTER_BITS if len(required) > _PARAMETER_BITS else _PARAMETER_BITS
    counter = f"[{bits}:{_PARAMETER_BITS}]"
    with_bit = (required + optional)[:bits]
    counted = required[bits:]
    unlimited = optional[max(bits - len(required), 0) :]
    if extra:
        unlimited.append(extra)
    rest = rules.reserve()  # the parametric rule, for all that follows the first member

    first = [[f"{symbol} {rest}::{1 << bit:#x}"] for bit, symbol in enumerate(with_bit)]
    counted_first = counted[:1] if strict else counted
    first += [[f"{symbol} {rest}::{1 << bits:#x}"] for symbol in counted_first]  # the counter is at one
    first += [[f"{symbol} {rest}::0x0"] for symbol in unlimited]
    if not required:
        first.append([])  # no members at all

    later = [f"{symbol} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, symbol in enumerate(with_bit)]
    for place, symbol in enumerate(counted):
        is_due = f"eq({counter}, {place})" if strict else f"lt({counter}, {len(counted)})"
        later.append(f"{symbol} {rest}::incr({counter}) %if {is_due}")
    later += [f"{symbol} {rest}::_" for symbol in unlimited]

    is_whole = f"is_ones([0:{min(len(required), bits)}])"
    if counted:
        is_whole = f"and({is_whole}, eq({counter}, {len(counted)}))"
    options = [f"{separator} {option}" for option in later]
    options.append(f"{EMPTY} %if {is_whole}" if required else EMPTY)
    rules.parametric(rest, options)
    return rules.rule(*first, needs=required)


def _by_subsets(rules: Rules, required: list[str], optional: list[str], extra: str, separator: str) -> str:
    """Return the rule for members in any order, with only plain rules.

    There is one rule for each set of members that may have been written, so only a few can be tracked.
    Required members are tracked first. If there are too many of them, they must come in their own order. An
    optional member that is not tracked may be repeated, which is still valid.
    """
    in_order = len(required) > _TRACKED_MEMBERS
    tracked = required if in_order else (required + optional)[:_TRACKED_MEMBERS]
    tracked_optional = len(tracked) - len(required)
    untracked = [[symbol] for symbol in (*optional[tracked_optional:], extra) if symbol]
    any_untracked = rules.rule(*untracked) if untracked else ""
    rests: dict[int, str] = {}  # the rule for all that follows, by the bits of the members that have been written

    # What may come after the members whose bits are set in `written`: one more, or else nothing.
    def options(written: int, lead: str) -> list[list[str]]:
        missing = [bit for bit in range(len(tracked)) if not written & (1 << bit)]
        due = missing[:1] if in_order else missing
        more = [[lead, tracked[bit], rests[written | (1 << bit)]] for bit in due]
        may_end = all(bit >= len(required) for bit in missing)  # the required members have the lowest bits
        return [*more, []] if may_end else more

    subsets = [(1 << count) - 1 for count in range(len(tracked) + 1)] if in_order else range(1 << len(tracked))
    for written in reversed(subsets):  # larger sets first, because smaller ones refer to them
        if written or untracked:
            rest = rules.rule(*options(written, separator))
            rests[written] = rules.rule([f"({separator} {any_untracked})*", rest]) if untracked else rest
    first = options(written=0, lead="")
    if untracked:
        first.append([any_untracked, rests[0]])
    return rules.rule(*first)


def _in_order(rules: Rules, members: Sequence[tuple[str, bool]], extra: str, separator: str) -> str:
    """Return the rule for members in their own order, which is built from the last member back.

    `later` matches the remaining members after an earlier one, so each has a separator. `first` does if none came.
    """
    later = rules.rule([f"({separator} {extra})*" if extra else ""])
    first = rules.rule([f"({extra} {later})?" if extra else ""])
    for member, is_required in reversed(members):
        if is_required:
            first = rules.rule([member, later])
            later = rules.rule([separator, member, later])
        else:
            first = rules.rule([member, later], [first])
            later = rules.rule([separator, member, later], [later])
    return first
