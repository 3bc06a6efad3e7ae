"""One job's side of the loop: given logits, it chooses tokens, consults the controller and reports output."""

import hashlib
import time
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Literal

from tabby_core.api import ApiError, Chunk, Done, Draft, EngineError, IdLogprob, Job, Output
from tabby_core.stepping.banned_strings import BannedStrings
from tabby_core.stepping.runner import Logits
from tabby_core.stepping.sampling.logprobs import logprob_of
from tabby_core.stepping.sampling.restrictions import NextMask
from tabby_core.stepping.sampling.sampler import Sampler
from tabby_core.stepping.threaded_engine import checked_prompt
from tabby_core.stepping.thrifty_drafter import ThriftyDrafter

# Tokens are sent at most this often, because each chunk wakes the server and the client, which takes a core from the
# model. No reader notices so short a gap.
CHUNK_SECONDS = 0.025

_DRAFT_WORTH_NOTICING = 4  # this many tokens of a draft show whether it is any good


class JobState:
    """One job's tokens and sampler. It is made on the event loop, and then used only on the engine's thread."""

    def __init__(self, job: Job, output: Output, *, vocab_size: int, context: int, fast_forward: bool) -> None:
        """Raise `ApiError` for a job that would make a forward pass fail."""
        prompt = checked_prompt(job, vocab_size, context)
        if job.sampling.banned_strings and not job.token_bytes:
            raise EngineError("a job with banned_strings needs token_bytes")

        self.output = output
        self.tokens = array("i", prompt)  # the prompt, then the output
        self.prompt_length = len(prompt)
        self.scope, self.caller = job.cache_scope, job.caller
        self.media = job.media
        self.preamble_length = self.outside_images(min(job.preamble_length, self.prompt_length - 1))
        self.turn_edges = job.turn_edges
        self._image_keys = [_cache_keys_of(media.digest, media.length) for media in job.media]
        # Why the reply is complete, or None while it goes on. `has_ended` is set once the client has been told.
        self.reason: Literal["stop", "length"] | None = "length" if job.max_tokens == 0 else None
        self.has_started = False
        self.has_searched_stores = False
        self.has_ended = False
        self._job = job
        self._vocab_size = vocab_size
        self._limit = min(self.prompt_length + (job.max_tokens or context), context)
        self._drafter = ThriftyDrafter(job.drafter, vocab_size)
        self._sampler = Sampler(job.sampling, job.stop_token_ids, vocab_size)
        phrases = job.sampling.banned_strings
        self._bans = BannedStrings(phrases, job.token_bytes) if phrases else None
        self._fast_forward = fast_forward and self._bans is None  # any token may have to be chosen again
        self._logprobs: list[IdLogprob] = []  # of the unsent tokens
        self._forced: deque[int] = deque()
        self._mask = NextMask(job.controller)  # it is replaced whenever the controller moves
        self._needs_masks = True  # the last choice took a whole mask, so the next one is likely to
        self._sent = self.prompt_length  # the client has the output up to this place in `tokens`
        self._next_chunk_at = 0.0

    def start(self, cached_tokens: int) -> None:
        """Report the job's first start. After a pause, `cached_tokens` would count the job's own earlier work."""
        if not self.has_started:
            self.has_started, self.output.cached_tokens = True, cached_tokens
            if self._job.on_start:
                self._job.on_start()

    def cache_keys(self, start: int = 0, end: int | None = None) -> "array[int]":
        """Return `tokens[start:end]` as the caches know them. Images can have equal ids, so each gets its own keys."""
        needs_copy = start or end is not None or self.media
        keys = self.tokens[start:end] if needs_copy else self.tokens
        for media, image_keys in zip(self.media, self._image_keys, strict=True):
            overlap_start = max(media.start, start)
            overlap_end = min(media.start + media.length, start + len(keys))
            if overlap_start < overlap_end:
                overlap = image_keys[overlap_start - media.start : overlap_end - media.start]
                keys[overlap_start - start : overlap_end - start] = overlap
        return keys

    def outside_images(self, length: int) -> int:
        """Return this length, or the start of the image that it would cut."""
        return next((one.start for one in self.media if one.start < length < one.start + one.length), length)

    def take_forced(self) -> None:
        """Append the tokens that must come next, so that one forward pass reads them all."""
        controller = self._job.controller
        if controller is None or not self._fast_forward:
            return
        while self.reason is None:
            if not self._forced:
                forced = controller.forced()
                if not all(0 <= token < self._vocab_size for token in forced):
                    raise EngineError("the constraint forces a token that the model cannot write")
                self._forced.extend(takewhile(self._sampler.restrictions.permit, forced))  # up to a banned one
            if not self._forced or self._job.logprobs is not None:  # a logprob needs a pass before its token
                return
            self._append(self._forced.popleft())

    def advance(self, logits: Logits) -> None:
        """Choose the next token and all that it forces. A banned string shortens `tokens`."""
        token = self._forced.popleft() if self._forced else self._choose(logits)
        if token is None:
            return
        self._append(token)
        if self._job.logprobs is not None and self.reason != "stop":  # a stop token is not part of the output
            self._logprobs.append(logprob_of(logits, token, self._job.logprobs))
        self.take_forced()
        if self._sent == self.prompt_length:  # later tokens go during the next pass, but the first must not wait
            self.send()

    def send_if_due(self) -> None:
        if time.monotonic() >= self._next_chunk_at:
            self.send()

    def send(self) -> None:
        """Send the new tokens, except those that may yet become a banned string."""
        end = self.prompt_length + self._bans.final if self._bans and not self.has_ended else len(self.tokens)
        if end <= self._sent:
            return
        self._next_chunk_at = time.monotonic() + CHUNK_SECONDS
        if self._logprobs:  # each token then has a chunk to itself, which ties its logprob to its text
            for logprob in self._logprobs[: end - self._sent]:
                self.output.put(Chunk([logprob.token_id], logprobs=[logprob]))
            del self._logprobs[: end - self._sent]
        else:
            self.output.put(Chunk(self.tokens[self._sent : end].tolist()))
        self._sent = end

    def work_ahead(self) -> None:
        """Use the time of a pass whose logits this job awaits: compute its mask, and look for text to draft."""
        if self._needs_masks and not self._forced:
            with suppress(Exception):  # if sampling needs the mask, it asks again and fails this job alone
                self._mask.compute()
        if (most := min(_DRAFT_WORTH_NOTICING, self.room_for_draft)) > 0:
            self._drafter.search_if_skipped(self.tokens[self.prompt_length :], most)

    def _choose(self, logits: Logits) -> int | None:
        """Return the next token, or None after going back to the start of a banned string."""
        controller = self._job.controller
        bans = self._bans
        generated = len(self.tokens) - self.prompt_length
        while True:
            token = self._sampler.sample(logits, self.tokens, generated, self._mask, bans.refused if bans else ())
            self._needs_masks = self._mask.was_needed
            if bans is None or token in self._job.stop_token_ids:
                return token
            kept = bans.add(token)
            if kept is None:
                return token
            if kept < generated:  # otherwise the string began in this very token, and the same logits serve again
                if controller is not None:
                    controller.rewind(generated - kept)
                    self._mask = NextMask(controller)
                end = self.prompt_length + kept
                del self.tokens[end:]
                del self._logprobs[end - self._sent :]
                return None

    @property
    def room_for_draft(self) -> int:
        """How many drafted tokens the job could use. There are none if it does not speculate."""
        may_draft = self._drafter.is_working and self.reason is None and not (self._forced or self._bans)
        return self._limit - len(self.tokens) - 1 if may_draft else 0  # a pass yields one token beyond its draft

    def propose(self, most: int, allowance: float) -> Draft:
        """Return a draft. `allowance` is the seconds that fruitless searches for one may take for each pass."""
        most = min(most, self.room_for_draft)
        return self._drafter.propose_within(allowance, self.tokens[self.prompt_length :], most) if most > 0 else Draft()

    def verify(self, rows: Sequence[Logits], draft: Sequence[int]) -> int:
        """Sample from row after row, for as long as the output agrees with the draft. Return how far it does.

        Row `i` follows the first `i` drafted tokens. Each token is sampled just as it would be with no draft, so the
        output is the same, and the controller never sees a token that is rejected.
        """
        start = len(self.tokens)
        accepted = 0
        while self.reason is None and len(self.tokens) == start + accepted:  # every new token was in the draft
            self.advance(rows[accepted])  # with forced tokens, this appends several
            for written, drafted in zip(self.tokens[start + accepted :], draft[accepted:], strict=False):
                if written != drafted:
                    break
                accepted += 1
        self.output.drafted_tokens += len(draft)
        self.output.accepted_tokens += accepted
        return accepted

    def remember_output(self) -> None:
        """Let later jobs draft from what this one has written."""
        self._drafter.finish(self.tokens[self.prompt_length :])

    def end(self, error: ApiError | None = None) -> None:
        """Send any unsent tokens, and then `Done` or the error. A second call does nothing."""
        if not self.has_ended:
            self.has_ended = True
            self.send()
            if error is None:
                self.remember_output()
            self.output.put(error or Done(self.reason or "stop", self.output.cached_tokens))

    def _append(self, token: int) -> None:
        if self._job.controller is not None:
            self._job.controller.accept(token)
            self._mask = NextMask(self._job.controller)
        if token in self._job.stop_token_ids:
            self.reason = "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) >= self._limit:
            self.reason = "length"


def _cache_keys_of(digest: bytes, count: int) -> "array[int]":
    """Return numbers that follow from the image's digest. They are negative, so that none equals a token's id."""
    numbers = array("i", hashlib.shake_128(digest).digest(4 * count))
    return array("i", [number if number < 0 else ~number for number in numbers])
