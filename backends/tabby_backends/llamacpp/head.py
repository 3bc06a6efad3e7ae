"""Drafts with a model's multi-token prediction (MTP) head.

The head is one more layer, with a cache of its own. It reads each token together with the model's hidden state from
before that token, and predicts the next one. To predict further, it reads its own token and its own hidden state.

It reads a reply's tokens late: just before its next draft, or once many have piled up. So rejected tokens never reach
it, and a head that is not asked costs almost nothing.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tabby_backends.llamacpp.context import Context, Hidden
from tabby_backends.llamacpp.library import llama_cpp
from tabby_core.api import Draft
from tabby_core.stepping.draft_model import likeliest
from tabby_core.stepping.runner import Feed

STATE_VERSION = 1  # of what `pack` writes; it is part of the runner's state key

_MOST_UNREAD = 64  # The head reads a slot's backlog once it has this many tokens.
_SIZES = struct.Struct("<2Q")  # the tokens in a slot, and the bytes of the head's cache for them


class _Backlog:
    """What the head has yet to read of one slot. Its positions count tokens, even where the model's do not."""

    def __init__(self, read: int, last: Hidden) -> None:
        self.read = read  # how many tokens the head's cache has
        self.tokens: list[int] = []  # those that follow them in the slot
        self.hidden = last  # a row from before each of those tokens, and then one from after the last

    def take(self, slot: int, most: int, leaving: int) -> tuple[Feed, Hidden]:
        """Return the first tokens for the head to read, but not the last `leaving`, and count them as read."""
        count = min(most, len(self.tokens) - leaving)
        taken = Feed(slot, self.read, self.tokens[:count], wants_logits=False), self.hidden[:count]
        self.read += count
        self.tokens = self.tokens[count:]
        self.hidden = self.hidden[count:].copy()
        return taken


class PredictionHead:
    """The head's memory of each slot. It must be told of every change to a slot."""

    def __init__(self, context: Context, model_context: Context) -> None:
        self._context = context
        self._model_context = model_context
        llama_cpp.llama_set_embeddings_nextn(model_context.handle, True, False)  # a hidden state for every token
        llama_cpp.llama_set_embeddings_nextn(context.handle, True, True)  # one for each row of logits
        # This stands in where the model's state is not known, which can only make drafts worse.
        self._blank = np.zeros((1, context.hidden_size), np.float32)
        self._slots: defaultdict[int, _Backlog] = defaultdict(lambda: _Backlog(0, self._blank))

    def follow(self, feeds: Sequence[Feed]) -> None:
        """Take note of the pass that the model has just run."""
        hidden = self._model_context.hidden_states(sum(len(feed.tokens) for feed in feeds))
        start = 0
        for feed in feeds:
            end = start + len(feed.tokens)
            self._append(feed.slot, feed.tokens, hidden[start:end], drafted=feed.logit_rows - 1)
            start = end

    def follow_image(self, slot: int, ids: Sequence[int]) -> None:
        """Take note of an image's tile, which the head reads as the ids that stand for it."""
        self._append(slot, ids, self._blank.repeat(len(ids), axis=0), drafted=0)

    def predict(self, next_tokens: Mapping[int, int], count: int) -> list[Draft]:
        """Return `count` tokens for each slot, to follow its entry in `next_tokens`. Each is the head's likeliest."""
        slots = {slot: self._slots[slot] for slot in next_tokens}
        # This is a pass of its own, because some heads give wrong hidden states if only some tokens have logits.
        self._catch_up(slots)
        feeds = [Feed(slot, backlog.read, [next_tokens[slot]], True) for slot, backlog in slots.items()]
        hidden = np.concatenate([backlog.hidden for backlog in slots.values()])  # one row each, by now
        tokens = np.zeros((len(slots), count), int)
        chances = np.zeros((len(slots), count))
        try:
            for step in range(count):
                for index, logits in enumerate(self._context.decode(feeds, hidden)):
                    tokens[index, step], chances[index, step] = likeliest(logits)
                hidden = self._context.hidden_states(len(feeds))
                predicted = zip(feeds, tokens[:, step].tolist(), strict=True)
                feeds = [Feed(feed.slot, feed.position + 1, [token], True) for feed, token in predicted]
        finally:  # The guesses must not stay in the head's cache.
            for slot, backlog in slots.items():
                self._context.cut(slot, backlog.read)
        return [Draft(*pair) for pair in zip(tokens.tolist(), chances.cumprod(axis=1).tolist(), strict=True)]

    def truncate(self, slot: int, length: int) -> None:
        """Keep a slot's first tokens. A cut into what the head has read loses the hidden state for that place."""
        backlog = self._slots[slot]
        unread_kept = length - backlog.read
        if length and unread_kept >= 0:
            backlog.tokens = backlog.tokens[:unread_kept]
            backlog.hidden = backlog.hidden[: unread_kept + 1]
        else:
            self._context.cut(slot, length)
            self._slots[slot] = _Backlog(length, self._blank)

    def copy(self, source: int, target: int, length: int) -> None:
        self._catch_up([source])  # what the two slots share must take room only once
        backlog = self._slots[source]
        is_whole = length == backlog.read
        self._context.copy(source, target, -1 if is_whole else length)
        self._slots[target] = _Backlog(length, backlog.hidden if is_whole else self._blank)

    def pack(self, slot: int) -> bytes:
        """Return the head's memory of a slot, to be put after the model's saved state."""
        self._catch_up([slot])
        backlog, state = self._slots[slot], self._context.save(slot)
        return b"".join((state, backlog.hidden.tobytes(), _SIZES.pack(backlog.read, len(state))))

    def unpack(self, slot: int, state: memoryview) -> memoryview:
        """Restore what `pack` wrote from the end of a saved state, and return what comes before it."""
        sizes_start = len(state) - _SIZES.size
        length, cache_bytes = _SIZES.unpack(state[-_SIZES.size :])
        hidden_start = sizes_start - self._blank.nbytes
        cache_start = hidden_start - cache_bytes
        self._context.restore(slot, state[cache_start:hidden_start])
        hidden = np.frombuffer(state[hidden_start:sizes_start], np.float32)
        self._slots[slot] = _Backlog(length, hidden[np.newaxis].copy())
        return state[:cache_start]

    def _append(self, slot: int, tokens: Sequence[int], hidden: Hidden, *, drafted: int) -> None:
        """Add to a slot's backlog, and read it if it is long. The last `drafted` tokens may yet be rejected."""
        backlog = self._slots[slot]
        backlog.tokens += tokens
        backlog.hidden = np.concatenate((backlog.hidden, hidden))
        if len(backlog.tokens) - drafted >= _MOST_UNREAD:
            self._catch_up([slot], leaving=drafted)

    def _catch_up(self, slots: Collection[int], leaving: int = 0) -> None:
        """Read the slots' backlogs, apart from this many last tokens, in passes that they share."""
        share = self._context.batch_size // len(slots)
        while behind := [slot for slot in slots if len(self._slots[slot].tokens) > leaving]:
            feeds, hidden = zip(*[self._slots[slot].take(slot, share, leaving) for slot in behind], strict=True)
            self._context.decode(feeds, np.concatenate(hidden))
