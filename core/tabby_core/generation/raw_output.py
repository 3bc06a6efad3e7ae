"""Reports an engine's output exactly as it arrives, for a request that sets `raw_output`.

The parser holds text back, and never sees the hidden tokens, which are the special ones that a reply leaves out. So its
`Trace` events alone could not show all of the output.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from tabby_core.api import Chunk, Event, RawOutput
from tabby_core.generation.decoder import Decoder


class SuppliedText(str):
    """The text of a chunk that the server has written in the model's place."""


class RawOutputReporter:
    """Follows the chunks of one try. An `Attempt` makes it, and it runs on the event loop."""

    def __init__(self, pieces: Sequence[bytes], parsed_pieces: Sequence[bytes], stem: str) -> None:
        """`parsed_pieces` is `pieces` without the bytes of hidden tokens. The output begins by repeating `stem`."""
        self._all = Decoder(pieces)
        self._parsed = Decoder(parsed_pieces)
        self._stem_left = len(stem)

    def report(self, chunk: Chunk, *, is_parsed: bool = True) -> list[Event]:
        """Label the chunk's text by its source. Without `is_parsed`, the chunk never reached the parser."""
        if isinstance(chunk.text, SuppliedText):
            return [RawOutput("supplied", str(chunk.text))] if chunk.text and is_parsed else []
        events = []
        for text, is_hidden in self._runs(chunk):
            unparsed_length = self._stem_left if is_parsed and not is_hidden else len(text)
            if not is_hidden:
                self._stem_left = max(self._stem_left - len(text), 0)
            events += [RawOutput("unparsed", text[:unparsed_length]), RawOutput("model", text[unparsed_length:])]
        return [event for event in events if event.text]

    def _runs(self, chunk: Chunk) -> Iterator[tuple[str, bool]]:
        """Yield the chunk's text in runs, each with whether its tokens are hidden."""
        if chunk.text is not None:
            yield chunk.text, False
            return
        for is_hidden, ids in groupby(chunk.token_ids, lambda id_: not self._parsed.piece(id_)):
            yield (self._all if is_hidden else self._parsed).decode(list(ids)), is_hidden
