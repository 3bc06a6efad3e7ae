"""Restricts each token that the library samples for a job to those that its grammar and its bans allow.

`MaskFilter` is one of the library's filters, because the library tells a filter about every token and every rewind,
even within a draft and after a requeue. It never becomes an active filter, because an active one must upload a mask at
every step. `MaskedSampler` applies the mask instead. It runs while the GPU is still busy with the forward pass, uploads
nothing for a step without a mask, and sees the library's own bans, so it can tell when no token is left.

Nothing here raises, because that would fail the whole batch. A failure goes into `MaskFilter.error`, and ends one job.

A set of tokens is stored as an integer in which bit `i` stands for token `i`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from exllamav3 import Filter
from exllamav3.generator.sampler import Sampler

from tabby_backends.exllamav3.server_link import RemoteController
from tabby_core.api import ApiError, Job, Sampling

NO_TOKEN = -1


class MaskFilter(Filter):  # type: ignore[misc]
    """Works out which tokens one job may sample next."""

    def __init__(self, job: Job, controller: RemoteController | None, tokenizer: Any, vocab_size: int) -> None:
        # A filter is inactive until its trigger token, and this one never comes. A trigger also makes the library
        # sample a draft one token at a time, so that each token gets its own mask.
        super().__init__(tokenizer, trigger_token=NO_TOKEN, prefix_str=None, eos_after_completed=False)
        self.error: ApiError | None = None
        self._controller = controller
        self._count = 0  # the tokens of the output so far
        self._allowed: int | None = None  # the last result of `allowed`

        sampling = job.sampling
        size = min(vocab_size, tokenizer.actual_vocab_size)  # A model may have logits for ids that are no tokens.
        self._every = (1 << size) - 1
        self._stops = _token_set(job.stop_token_ids, size)
        self._min_tokens = float("inf") if sampling.ban_eos_token else sampling.min_tokens or 0
        self._permitted = self._every & ~_token_set(sampling.banned_tokens or (), size)
        if sampling.allowed_tokens:
            self._permitted &= _token_set(sampling.allowed_tokens, size)

    @staticmethod
    def is_needed(sampling: Sampling) -> bool:
        """Return whether a job needs the filter even if it has no controller."""
        bans = sampling.banned_tokens or sampling.allowed_tokens or sampling.banned_strings
        return bool(bans or sampling.min_tokens or sampling.ban_eos_token)

    def allowed(self, library_mask: Any) -> int | None:
        """Return the tokens that may come next, or None for all. If there are none, set `error` and return None."""
        allowed = self._permitted
        mask = None if self._controller is None else self._controller.mask()
        if mask is not None:
            in_grammar = int.from_bytes(mask, "little")
            allowed = (allowed & in_grammar) or (self._stops & in_grammar)  # A reply may always end.
        if library_mask is not None:  # After a rewind, the library bans the tokens that led to a banned string.
            allowed &= _pack(library_mask.isfinite().cpu().numpy())
        if self._count < self._min_tokens:
            allowed = (allowed & ~self._stops) or allowed  # A finished grammar allows only stop tokens.
        if not allowed:
            self.error = ApiError(
                "No token can come next: banned_tokens, allowed_tokens or banned_strings rule out all that is left."
            )
        self._allowed = None if allowed in (0, self._every) else allowed
        return self._allowed

    def feed(self, token: int) -> bool:
        """Record a sampled token, and return whether the job must end."""
        self._count += 1
        if self._allowed is not None and not (self._allowed >> token) & 1:
            self.error = ApiError("The penalties and logit_bias leave no allowed token with any probability.")
        if self._controller is not None and self.error is None:
            self._controller.accept(token)
        _count_held_tokens(self.job)
        return self.error is not None

    def rewind(self, num_tokens: int) -> None:
        self._count -= num_tokens
        if self._controller is not None:
            self._controller.rewind(num_tokens)

    def reset(self) -> None:
        """Do nothing. The library calls this only once, before the first token."""


class MaskedSampler(Sampler):  # type: ignore[misc]
    """Runs a sampler under a `MaskFilter`'s mask."""

    def __init__(self, sampler: Any, mask_filter: MaskFilter) -> None:
        super().__init__()
        self.reqs_past_ids = sampler.reqs_past_ids
        self._sampler = sampler
        self._mask_filter = mask_filter
        self._uploaded: int | None = None
        self._host_mask: torch.Tensor | None = None
        self._device_mask: torch.Tensor | None = None

    def forward(self, logits: torch.Tensor, *rest: Any, logit_mask: Any = None) -> Any:
        allowed = self._mask_filter.allowed(logit_mask)
        return self._sampler.forward(logits, *rest, logit_mask=None if allowed is None else self._mask(allowed, logits))

    def _mask(self, allowed: int, logits: torch.Tensor) -> torch.Tensor | None:
        """Return the set on the logits' device, as the bits of 32-bit words. It is uploaded only if it has changed."""
        if allowed != self._uploaded:
            words = (logits.shape[-1] + 31) // 32
            if self._host_mask is None:
                self._host_mask = torch.empty((1, words), dtype=torch.int32, pin_memory=logits.is_cuda)
            # The buffer is safe to overwrite: its last upload has finished, because that step's token was read back.
            self._host_mask.numpy()[0] = np.frombuffer(allowed.to_bytes(words * 4, "little"), np.int32)
            self._device_mask = self._host_mask.to(logits.device, non_blocking=True)
            self._uploaded = allowed
        return self._device_mask


def _count_held_tokens(job: Any) -> None:
    """Make a banned-string rewind cover every token that it takes out of the output.

    The library does not count a token that ends inside a character. It would drop such a token from the output and
    leave it in the sequence, so that the client and the grammar would see different text.

    The library holds back tokens that may begin a banned string, and keeps a checkpoint from before them. Its "offset"
    is how many tokens a rewind takes back, and its "explored_tokens" are those that may not be chosen there again.
    """
    checkpoint = job.checkpoint
    if checkpoint is None:
        return
    held_before = len(checkpoint["held_tokens"])
    held_since = job.held_tokens.torch()[0, held_before:].tolist()
    checkpoint["offset"] = len(held_since)
    if held_since and held_since[0] not in checkpoint["explored_tokens"]:
        checkpoint["explored_tokens"].append(held_since[0])


def _token_set(token_ids: Iterable[int], size: int) -> int:
    members = np.zeros(size, bool)
    members[[token_id for token_id in token_ids if 0 <= token_id < size]] = True
    return _pack(members)


def _pack(members: np.ndarray[Any, Any]) -> int:
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")
