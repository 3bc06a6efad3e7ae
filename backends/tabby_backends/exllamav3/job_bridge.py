"""Translates one of the server's jobs into a job of the library, and the library's results into output."""

import math
from contextlib import suppress
from typing import Any

import torch

from tabby_backends.exllamav3.drafts import JobDrafts
from tabby_backends.exllamav3.loading import LoadedModel
from tabby_backends.exllamav3.mask_filter import MaskedSampler, MaskFilter
from tabby_backends.exllamav3.samplers import SamplerChain
from tabby_backends.exllamav3.scoped_job import ScopedJob
from tabby_backends.exllamav3.settings import PAGE_SIZE
from tabby_core.api import ApiError, Chunk, ContextOverflowError, Done, EngineError, IdLogprob, Job, Output

OUTPUT_CHUNK = 512  # A long job reserves cache for this many tokens at a time.
LOOP_REPEATS = 2
IMPOSSIBLE = -9999.0  # OpenAI's API gives this logprob for a probability of zero.

Result = dict[str, Any]


class JobBridge:
    """Holds the library's job for one `Job`, and sends its results to the `Output`.

    `ExLlamaV3Engine.submit` makes it on a worker thread. After that, only the engine's thread uses it.
    """

    def __init__(self, job: Job, output: Output, model: LoadedModel) -> None:
        """Raise `ApiError` for a job that would make the library fail its whole batch."""
        self.output = output
        self.caller = job.caller
        self._job = job
        prompt = _checked_prompt(job, model)
        embeddings: list[Any] = []
        if job.media and model.vision:
            prompt, embeddings = model.vision.insert(prompt, job.media)
            output.prompt_tokens = len(prompt)
        self._tokens_left = min(job.max_tokens or model.context_length, model.context_length - len(prompt))

        sampler: Any = SamplerChain(job.sampling, len(prompt), model.tokenizer)
        self._mask_filter = None
        if MaskFilter.is_needed(job):
            self._mask_filter = MaskFilter(job, model.tokenizer, model.vocab_size)
            sampler = MaskedSampler(sampler, self._mask_filter)

        banned_strings = [text for text in job.sampling.banned_strings or () if text]
        # A banned string takes tokens back out of the output, which a drafter does not expect.
        self._drafts = JobDrafts(None if banned_strings else job.drafter, output, len(prompt), model.vocab_size)
        self._sent: list[int] = []
        window = _loop_window(job, self._tokens_left)
        # The library requeues a job after each chunk of output, and then forgets a half-matched banned string and the
        # loop detector's history. So a chunk spans two loop windows, and a job with banned strings is not chunked.
        chunk = max(OUTPUT_CHUNK, 2 * window)
        chunked = model.settings.output_chunking and self._tokens_left > chunk and not banned_strings
        self.library_job = ScopedJob(
            torch.tensor([prompt]),
            # The library does not look for banned strings in its last token, so that one is sampled and dropped.
            max_new_tokens=self._tokens_left + bool(banned_strings),
            max_rq_tokens=chunk if chunked else None,
            sampler=sampler,
            seed=job.sampling.seed,
            filters=[self._mask_filter] if self._mask_filter else [],
            stop_conditions=list(job.stop_token_ids),
            banned_strings=banned_strings,
            stop_on_loop=(window, LOOP_REPEATS) if window else None,
            return_probs=job.logprobs is not None,
            return_top_tokens=min(job.logprobs or 0, model.vocab_size),
            identifier=self._drafts,
            embeddings=embeddings,
        )
        self.library_job.cache_scope, self.library_job.caller = job.cache_scope, job.caller

    def send_result(self, result: Result) -> bool:
        """Send one of the library's results to the output, and return whether the job has ended."""
        if self._mask_filter is not None and self._mask_filter.error is not None:
            self.send(self._mask_filter.error)
            return True
        if result["stage"] == "error":
            self.send(EngineError(f"The engine failed this request: {result['error']}"))
            return True
        if result["stage"] == "started" and self._job.on_start:
            self._job.on_start()
        if result["stage"] == "prefill":
            self.send(Chunk())
        if "token_ids" in result:
            self.output.cached_tokens = _cached_tokens(self.library_job)
            self._send_tokens(result, result["token_ids"].tolist()[0])
        if not result["eos"]:
            return False

        stopped = result["eos_reason"] == "stop_token"
        if stopped:  # The tokens that the library was holding back arrive together with the stop token.
            self._send_tokens(result["held"], result["held"]["token_ids"].tolist()[0][:-1])
        self._drafts.finish(self._sent)
        self.send(Done("stop" if stopped and self._tokens_left else "length", result["cached_tokens"]))
        return True

    def send(self, item: Chunk | Done | ApiError) -> None:
        with suppress(RuntimeError):  # The event loop has closed, so nobody is reading.
            self.output.put(item)

    def _send_tokens(self, result: Result, token_ids: list[int]) -> None:
        token_ids = token_ids[: self._tokens_left]
        self._tokens_left -= len(token_ids)
        self._sent += token_ids
        logprobs = [] if self._job.logprobs is None else _logprobs(result, token_ids)
        if token_ids:
            self.send(Chunk(token_ids, None, logprobs))


def _checked_prompt(job: Job, model: LoadedModel) -> list[int]:
    prompt = job.prompt
    if isinstance(prompt, str):
        raise EngineError("The exllamav3 backend takes token ids, and this model has no tokenizer to make them.")
    if not prompt:
        raise ApiError("The prompt is empty.", param="prompt")
    if len(prompt) >= model.context_length:
        raise ContextOverflowError(len(prompt), model.context_length)
    if min(prompt) < 0 or max(prompt) >= model.vocab_size:
        raise ApiError(f"The prompt has a token id outside 0 to {model.vocab_size - 1}.", param="prompt")
    return prompt


def _loop_window(job: Job, max_tokens: int) -> int:
    window = job.sampling.loop_detect_window or 0
    if 0 < window <= LOOP_REPEATS:
        raise ApiError(f"loop_detect_window must be 0, or more than {LOOP_REPEATS}.", param="loop_detect_window")
    return window if window < max_tokens else 0  # A longer window could never fill, and would waste memory.


def _cached_tokens(library_job: Any) -> int:
    """Return the prompt tokens taken from the cache. The library reports them only for a job that it ends itself."""
    if library_job.rq_cached:
        return int(library_job.rq_cached[1])
    return int(library_job.cached_pages * PAGE_SIZE + library_job.cached_tokens)


def _logprobs(result: Result, token_ids: list[int]) -> list[IdLogprob]:
    pairs = zip(token_ids, result["token_probs"].tolist()[0], strict=False)
    entries = [IdLogprob(token_id, _log(probability)) for token_id, probability in pairs]
    if "top_k_tokens" in result:
        rows = zip(entries, result["top_k_tokens"].tolist()[0], result["top_k_probs"].tolist()[0], strict=False)
        for entry, others, probabilities in rows:
            entry.alternatives = tuple(zip(others, map(_log, probabilities), strict=True))
    return entries


def _log(probability: float) -> float:
    return math.log(probability) if probability > 0 else IMPOSSIBLE
