"""Loads a draft model beside the main one. Both run in one process, so that they share llama.cpp's threads."""

from pathlib import Path

from msgspec import structs

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.companions import Companions
from tabby_backends.llamacpp.loading import load_to_fit
from tabby_backends.llamacpp.runner import LlamaRunner
from tabby_backends.llamacpp.threads import Threads
from tabby_backends.llamacpp.vocabulary import Vocabulary
from tabby_core.api import SetupError

_SHARE_OF_EQUAL_TOKENS = 0.98  # Models of one family may differ in their special tokens.


def add_draft_model(
    runner: LlamaRunner, file: Path, draft_file: Path, settings: LlamaCppSettings, threads: Threads
) -> None:
    draft_vocabulary = Vocabulary(draft_file)
    pieces, draft_pieces = Vocabulary(file).pieces(), draft_vocabulary.pieces()
    equal_tokens = sum(piece == draft_piece for piece, draft_piece in zip(pieces, draft_pieces, strict=False))
    if equal_tokens < _SHARE_OF_EQUAL_TOKENS * len(pieces):
        raise SetupError(f"{draft_file.name} has another vocabulary than {file.name}: use a model of the same family")
    # The draft model gets no projector and no adapters, and reads an image's ids as text. That costs only wrong drafts.
    length = runner.sizes.context
    settings = structs.replace(settings, max_seq_len=length, cache_size=length, max_batch_size=1, draft_mode="disabled")
    draft_runner = load_to_fit(draft_file, draft_vocabulary.facts(), settings, Companions(), threads, lambda *_: None)
    runner.use_draft_model(draft_runner, settings.draft_length)
    # Only a model with recurrent layers has a `max_undoable_feed`. It would read the prompt again after a wrong draft.
    if draft_runner.max_undoable_feed:
        raise SetupError(f"{draft_file.name} has recurrent layers, so it cannot undo a draft: use another draft model")
