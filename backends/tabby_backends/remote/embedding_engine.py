"""Embeds and ranks through a remote engine's /v1/embeddings and /v1/rerank.

The engine pools and normalises. It does not know the prefixes or the length that sentence-transformers' files in the
model's folder give, so those are applied here.
"""

import asyncio
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct, field

from tabby_backends.common.embedding.files import SentenceFiles
from tabby_backends.remote.client import Client, back_off
from tabby_backends.remote.failures import DisconnectedError, RemoteError
from tabby_backends.remote.monitor import EngineIdentity, EngineMonitor
from tabby_backends.remote.prompt_text import read_tokenizer
from tabby_backends.remote.settings import RemoteSettings
from tabby_core.api import CountedList, Engine, EngineError, JsonObject, ModelFacts, ModelSource

T = TypeVar("T")

INPUTS_PER_REQUEST = 64  # which keeps an answer small enough to decode on the event loop
_LONGEST_TOKEN = 100  # in characters; no more of a text is encoded than its first tokens could cover


class _Usage(Struct):
    prompt_tokens: int = 0
    total_tokens: int = 0


class _Vector(Struct):
    index: int
    embedding: list[float]


class _Vectors(Struct):
    data: list[_Vector]
    usage: _Usage = field(default_factory=_Usage)


class _Score(Struct):
    index: int
    relevance_score: float


class _Scores(Struct):
    results: list[_Score]
    usage: _Usage = field(default_factory=_Usage)


class _SglangScore(Struct):
    index: int
    score: float
    meta_info: _Usage | None = None


class _CutText(NamedTuple):
    text: str
    tokens: int


class RemoteEmbeddingEngine(Engine):
    """A model that embeds or ranks on a remote engine. It runs on the event loop."""

    device = "remote"

    def __init__(self, source: ModelSource, settings: RemoteSettings) -> None:
        files = SentenceFiles.read(source)
        self.tasks = frozenset({settings.task})
        self.max_batch_size = settings.max_batch_size or 1
        self.prompt_names = frozenset(files.prompts) - {""}
        self._prefixes = files.prompts
        self.context_length = self._own_length = settings.max_seq_len or files.inputs.max_seq_length
        self._tokenizer = read_tokenizer(source.folder) if "tokenizer.json" in source.files else None
        self._retries = settings.remote_retries
        self._client = Client(settings)
        self._monitor = EngineMonitor(self._client, source.folder.name, settings, self._adopt, ModelFacts())
        self._monitor.start()

    async def embed(self, inputs: Sequence[list[int] | str], prompt_name: str = "") -> list[Sequence[float]]:
        prefix = self._prefixes[prompt_name]
        vectors: list[Sequence[float]] = []
        tokens = 0
        truncated: list[int] = []
        for start in range(0, len(inputs), INPUTS_PER_REQUEST):
            unprefixed = inputs[start : start + INPUTS_PER_REQUEST]
            whole = [prefix + one if isinstance(one, str) else one for one in unprefixed]
            batch = await asyncio.to_thread(self._fit_all, whole)
            truncated += (start + index for index, one in enumerate(batch) if len(one) < len(whole[index]))
            answer = await self._ask("embeddings", _Vectors, {"input": batch, "encoding_format": "float"})
            vectors += _in_order([(item.index, item.embedding) for item in answer.data], len(batch))
            tokens += answer.usage.prompt_tokens or answer.usage.total_tokens
        return CountedList(vectors, tokens, truncated)

    async def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        cut_query, cut_documents = await asyncio.to_thread(self._fit_pairs, query, documents)
        truncated = (index for index, cut in enumerate(cut_documents) if (cut_query, cut) != (query, documents[index]))
        body = {"query": cut_query, "documents": cut_documents, "top_n": len(documents), "return_documents": False}
        answer: _Scores | list[_SglangScore] = await self._ask("rerank", _Scores | list[_SglangScore], body)  # type: ignore[arg-type]
        if isinstance(answer, list):  # SGLang answers with a bare list, and counts tokens for each document.
            usage = _Usage(sum(item.meta_info.prompt_tokens for item in answer if item.meta_info))
            answer = _Scores([_Score(item.index, item.score) for item in answer], usage)
        scores = _in_order([(item.index, item.relevance_score) for item in answer.results], len(documents))
        return CountedList(scores, answer.usage.prompt_tokens or answer.usage.total_tokens, truncated)

    def fault(self) -> str | None:
        return self._monitor.fault

    async def close(self) -> None:
        self._monitor.stop()

    def _adopt(self, identity: EngineIdentity) -> None:
        self.context_length = min(filter(None, (self._own_length, identity.context_length)), default=None)

    def _fit_all(self, inputs: Sequence[list[int] | str]) -> list[list[int] | str]:
        """Cut each text that is too long, as sentence-transformers does. Ids stay whole, for the engine to refuse."""
        return [self._cut(one, self._room(is_pair=False)).text if isinstance(one, str) else one for one in inputs]

    def _fit_pairs(self, query: str, documents: Sequence[str]) -> tuple[str, list[str]]:
        """Cut the documents to the room beside the query. A query may take half of the room, or more if it is free."""
        room = self._room(is_pair=True)
        longest = max(self._cut(document, room).tokens for document in documents)
        cut_query = self._cut(query, max(room // 2, room - longest))
        return cut_query.text, [self._cut(document, room - cut_query.tokens).text for document in documents]

    def _room(self, *, is_pair: bool) -> int:
        """Return how many tokens of text fit beside the special tokens. It is below 1 if the length is unknown."""
        markers = self._tokenizer.num_special_tokens_to_add(is_pair) if self._tokenizer else 0
        return (self.context_length or 0) - int(markers)

    def _cut(self, text: str, room: int) -> _CutText:
        """Return the text's first `room` tokens as text, and their count. If the room is unknown, nothing is cut."""
        if self._tokenizer is None or room < 1:
            return _CutText(text, 0)
        text = text[: room * _LONGEST_TOKEN]
        # Unlike `encode`, this method releases the GIL. An offset is a token's start and end in the text.
        offsets = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(offsets) <= room:
            return _CutText(text, len(offsets))
        start_of_excess, _ = offsets[room]
        return _CutText(text[:start_of_excess].rstrip(), room)

    async def _ask(self, route: str, shape: type[T], body: JsonObject) -> T:
        path = f"{self._client.api}/{route}"
        for retries in itertools.count():
            try:
                answer = await self._client.fetch(path, shape, body | {"model": await self._monitor.model_name()})
                break
            except EngineError as error:
                if not isinstance(error, DisconnectedError) or retries == self._retries:
                    self._monitor.note_failure(error)
                    raise
            await back_off(retries)
        if answer is None:
            advice = "Start it for this kind of model, as with llama-server's --embeddings or --reranking."
            raise RemoteError(f"The remote engine does not serve /v1/{route}. {advice}")
        return answer


def _in_order(items: list[tuple[int, T]], count: int) -> list[T]:
    """Return the results by their inputs' indexes, since an engine may sort them."""
    results = dict(items)
    if len(items) != count or results.keys() != set(range(count)):
        raise RemoteError(f"The remote engine's answer does not have one result for each of {count} inputs.")
    return [results[index] for index in range(count)]
