"""Translates one of the server's jobs into a job of the library, and the library's results into events.

The library reserves cache for all the output that a job may write. So a long job is run in chunks, and the library
requeues it after each, as a new job whose prompt includes the output so far.
"""

import math
from typing import Any

import torch

from tabby_backends.exllamav3.generator import JobDrafts
from tabby_backends.exllamav3.loading import LoadedModel
from tabby_backends.exllamav3.loop_detector import LoopDetector
from tabby_backends.exllamav3.mask_filter import MaskedSampler, MaskFilter
from tabby_backends.exllamav3.messages import Arrival, Outlook
from tabby_backends.exllamav3.preambles import PreambleJob
from tabby_backends.exllamav3.samplers import SamplerChain
from tabby_backends.exllamav3.server_link import RemoteController, ServerLink
from tabby_backends.exllamav3.settings import PAGE_SIZE
from tabby_core.api import ApiError, Chunk, Done, EngineError, IdLogprob

OUTPUT_CHUNK = 512  # A long job reserves cache for this many tokens at a time.

Result = dict[str, Any]


class JobBridge(JobDrafts):
    """Holds the library's job for one `Job`. It is that job's `identifier`, which the library keeps on a requeue."""

    def __init__(self, arrival: Arrival, server: ServerLink, model: LoadedModel) -> None:
        self._job = job = arrival.job
        self.number = arrival.number
        self.caller = job.caller
        self._server = server
        self._counts = (0, 0, 0)  # the cached, drafted and accepted tokens, as the server last heard them
        prompt = job.prompt
        assert isinstance(prompt, list)
        embeddings: list[Any] = []
        # The server has checked the images and the length, but a restart may have changed the model since.
        if job.media and model.vision:
            prompt, embeddings = model.vision.insert(prompt, job.media)
        elif job.media:
            raise EngineError("The model was loaded again without its vision.", status=503)
        self._prompt_length = len(prompt)
        self._tokens_left = min(job.max_tokens or model.context_length, model.context_length - len(prompt))
        if self._tokens_left < 1:
            raise EngineError("The model was loaded again with a shorter context: send the request again.", status=503)

        sampler: Any = SamplerChain(job.sampling, len(prompt), model.tokenizer)
        self._controller = RemoteController(self.number, server) if arrival.has_controller else None
        self._mask_filter = None
        if self._controller or MaskFilter.is_needed(job.sampling):
            self._mask_filter = MaskFilter(job, self._controller, model.tokenizer, model.vocab_size)
            sampler = MaskedSampler(sampler, self._mask_filter)

        banned_strings = [text for text in job.sampling.banned_strings or () if text]
        window = job.sampling.loop_detect_window
        self._loops = LoopDetector(window, self._tokens_left) if window else None
        # The library requeues a job after each chunk of output, and then forgets a half-matched banned string.
        chunked = model.settings.output_chunking and self._tokens_left > OUTPUT_CHUNK and not banned_strings
        self.library_job = PreambleJob(
            torch.tensor([prompt]),
            # The library does not look for banned strings in its last token, so one more is sampled and dropped.
            max_new_tokens=self._tokens_left + (1 if banned_strings else 0),
            max_rq_tokens=OUTPUT_CHUNK if chunked else None,
            sampler=sampler,
            seed=job.sampling.seed,
            filters=[self._mask_filter] if self._mask_filter else [],
            stop_conditions=list(job.stop_token_ids),
            banned_strings=banned_strings,
            return_probs=job.logprobs is not None,
            return_top_tokens=min(job.logprobs or 0, model.vocab_size),
            identifier=self,
            embeddings=embeddings,
            cache_salt=job.cache_scope,
        )
        self.library_job.preamble_length = min(job.preamble_length, len(prompt))

    def look_ahead(self, outlook: Outlook) -> None:
        self.outlook = outlook
        if self._controller:
            self._controller.set_mask(outlook.mask)

    def send_start(self) -> None:
        self._server.tell(self.number, "start", self._prompt_length)

    def send_result(self, result: Result) -> bool:
        """Tell the server one of the library's results, and return whether the job has ended."""
        if self._mask_filter is not None and self._mask_filter.error is not None:
            self._put(self._mask_filter.error)
            return True
        if result["stage"] == "error":
            self._put(EngineError(f"The engine failed this request: {result['error']}"))
            return True
        if result["stage"] == "started":
            self.send_start()
        if result["stage"] == "prefill":
            self._put(Chunk())  # An empty chunk shows that the job is alive.
        else:
            counts = (_cached_tokens(self.library_job), self.drafted, self.accepted)
            if counts != self._counts:
                self._counts = counts
                self._server.tell(self.number, "count", *counts)
        if "token_ids" in result:
            self._send_tokens(result, result["token_ids"].tolist()[0])
        if not result["eos"] and self._tokens_left:  # "eos" means that the library has ended the job, for any reason.
            return False

        has_stop_token = result.get("eos_reason") == "stop_token"
        if has_stop_token:
            held = result["held"]  # These are the tokens that the library was holding back, and last the stop token.
            self._send_tokens(held, held["token_ids"].tolist()[0][:-1])
        self._put(Done("stop" if has_stop_token and self._tokens_left else "length", _cached_tokens(self.library_job)))
        return True

    def _put(self, item: Chunk | Done | ApiError) -> None:
        self._server.tell(self.number, "put", item)

    def _send_tokens(self, result: Result, token_ids: list[int]) -> None:
        """Send as many tokens as the job has left. A reply that is found to repeat itself has none left after that."""
        if self._loops and (end_of_loop := self._loops.end_of_loop(token_ids)):
            self._tokens_left = min(self._tokens_left, end_of_loop)
        token_ids = token_ids[: self._tokens_left]
        self._tokens_left -= len(token_ids)
        logprobs = [] if self._job.logprobs is None else _logprobs(result, token_ids)
        if token_ids:
            self._put(Chunk(token_ids, None, logprobs))


def _cached_tokens(library_job: Any) -> int:
    """Return the prompt tokens taken from the cache. The library reports them only for a job that it ends itself."""
    if library_job.rq_cached:  # After a requeue, this has the pages and the tokens that were cached at first.
        return int(library_job.rq_cached[1])
    return int(library_job.cached_pages * PAGE_SIZE + library_job.cached_tokens)


def _logprobs(result: Result, token_ids: list[int]) -> list[IdLogprob]:
    """Return the logprobs of these tokens. The result's probabilities are a batch of one, and may cover more."""
    pairs = zip(token_ids, result["token_probs"].tolist()[0], strict=False)
    entries = [IdLogprob(token_id, _log(probability)) for token_id, probability in pairs]
    if "top_k_tokens" in result:
        top_ids, top_probabilities = result["top_k_tokens"].tolist()[0], result["top_k_probs"].tolist()[0]
        for entry, ids, probabilities in zip(entries, top_ids, top_probabilities, strict=False):
            entry.alternatives = tuple(zip(ids, map(_log, probabilities), strict=True))
    return entries


def _log(probability: float) -> float:
    return math.log(probability) if probability > 0 else -math.inf
