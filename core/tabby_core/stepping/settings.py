"""The config keys of the step loop, and the sizes that follow from them."""

import logging
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, structs

from tabby_core.api import BackendSettings, SetupError

logger = logging.getLogger(__name__)

Positive = Annotated[int, Meta(ge=1)]

# The default context stops here, because few machines can hold the cache for a model's own million tokens.
DEFAULT_TOKEN_LIMIT = 32768
SMALLEST_DEFAULT_CONTEXT = 2048  # A default context that does not fit in memory is halved down to this.


class SteppingSettings(BackendSettings, frozen=True, kw_only=True):
    """The config keys that every backend on the step loop has."""

    cache_size: Positive | None = None
    chunk_size: Positive | None = None
    max_batch_size: Positive = 8
    fast_forward: bool = True
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    isolate: bool = True  # run the model in a child process
    speculation: bool = True  # the core has this key too; a runner may need memory for it
    ram_cache_size: Annotated[float, Meta(ge=0, le=1e9)] = 8  # in GB
    disk_cache_dir: str | None = None
    disk_cache_size: Annotated[float, Meta(gt=0, le=1e9)] = 50  # in GB


class Sizes(Struct, frozen=True, kw_only=True):
    """The limits within which the step loop keeps a runner."""

    context: int  # tokens in one sequence
    cache: int  # tokens in all slots together
    chunk: int  # prompt tokens in one forward pass
    batch: int  # sequences that run at once
    spare_slots: int | None = None  # slots beyond `batch`, at least 1; None means `batch + 2`

    @property
    def slots(self) -> int:
        """The number of slots: one for each running sequence, and spare ones that keep prefixes for reuse."""
        return self.batch + (self.spare_slots or self.batch + 2)

    @classmethod
    def choose(cls, settings: SteppingSettings, trained_context: int | None, *, on_cpu: bool) -> "Sizes":
        """Return the sizes that the settings ask for, with defaults that assume there is enough memory."""
        limit = settings.cache_size or DEFAULT_TOKEN_LIMIT
        context = settings.max_seq_len or min(trained_context or limit, limit)
        cache = settings.cache_size or max(context, min(2 * context, DEFAULT_TOKEN_LIMIT))
        if cache < context:
            raise SetupError(f"cache_size ({cache}) must be at least max_seq_len ({context})")
        chunk = min(settings.chunk_size or (256 if on_cpu else 2048), cache)
        return cls(context=context, cache=cache, chunk=chunk, batch=settings.max_batch_size)

    def fallbacks(self, settings: SteppingSettings) -> list["Sizes"]:
        """Return these sizes, and then ever smaller ones to use if memory is short. A configured size never shrinks."""
        if settings.cache_size:
            return [self]
        # First the cache shrinks to one context, and then both are halved.
        lengths = [self.context] if self.cache > self.context else []
        length = self.context
        while not settings.max_seq_len and length > SMALLEST_DEFAULT_CONTEXT:
            length = max(length // 2, SMALLEST_DEFAULT_CONTEXT)
            lengths.append(length)
        return [self, *(structs.replace(self, context=n, cache=n, chunk=min(self.chunk, n)) for n in lengths)]

    def log_choice(self, model_name: str, wanted: "Sizes") -> None:
        """Log these sizes, as a warning if a lack of memory has made the context shorter than `wanted`."""
        chosen = f"{model_name} has a context of {self.context} tokens and a cache of {self.cache} tokens"
        if self.context < wanted.context:
            reason = f"a context of {wanted.context} does not fit in the free memory"
            logger.warning("%s, because %s. Set max_seq_len to choose it yourself.", chosen, reason)
        else:
            logger.info("%s", chosen)


class PreambleFolder(NamedTuple):
    """Where prompts' instructions and tools are stored, as `Engine.keep_preambles` was told."""

    path: Path
    max_bytes: int
