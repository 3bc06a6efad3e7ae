"""Chooses where in a prompt a pass must end, to store its preamble or to keep a checkpoint.

A model that cannot rewind gets a checkpoint wherever a later prompt is likely to part from this one: after the
preamble, around the user's last message, where this prompt parted from an earlier one, and near its end.
"""

from typing import NamedTuple

from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import LOOSE_END, WORTH_SHARING


class Stop(NamedTuple):
    """A length of the prompt at which a pass must end."""

    length: int
    is_lasting: bool  # later turns may still need its checkpoint after they have passed it


def likely_forks(state: JobState, parted_at: int) -> list[Stop]:
    """Return the places for checkpoints, in order. `parted_at` is the most tokens that a slot shares with the job."""
    end = state.outside_images(state.prompt_length - LOOSE_END)
    edges = {min(state.outside_images(edge), end) for edge in state.turn_edges}  # of the user's last message
    lasting = {state.preamble_length, *edges}
    if parted_at < end:
        lasting.add(state.outside_images(parted_at))
    forks = []
    previous = 0
    for length in sorted({*lasting, end}):
        ends_preamble = length != 0 and length == state.preamble_length
        if length - previous >= WORTH_SHARING or ends_preamble:  # of two that are close, the earlier serves for both
            forks.append(Stop(length, is_lasting=length in lasting))
            previous = length
    return forks
