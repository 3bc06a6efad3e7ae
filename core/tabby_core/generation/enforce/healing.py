"""Token healing: takes the last tokens off a prompt, and holds the model to writing their text, the stem, again."""

from functools import partial

from msgspec import structs

from tabby_core.api import Engine, Job
from tabby_core.generation.enforce.base import Enforcer, Submit
from tabby_core.prompt.healing import Stem, TokensByText
from tabby_core.syntax.grammar.export.expressions import ANY_TEXT, lexeme, literal
from tabby_core.syntax.grammar.export.gbnf import write_gbnf
from tabby_core.syntax.grammar.export.lark_writer import write_lark


class Healing(Enforcer):
    """Uses masks where the engine takes them, and otherwise a grammar in the engine's own syntax."""

    def __init__(self, stem: Stem, engine: Engine, tokens: TokensByText) -> None:
        self.stem = stem.text
        self._count = stem.tokens
        self._engine = engine
        self._tokens = tokens

    def bind(self, job: Job) -> Submit:
        job = structs.replace(job, prompt=job.prompt[: -self._count])
        if self._engine.takes_controller:
            job = structs.replace(job, controller=_StemController(self.stem.encode(), self._tokens))
        else:
            reply = lexeme(literal(self.stem), ANY_TEXT)
            grammar = write_gbnf(reply) if self._engine.grammar_syntax == "gbnf" else write_lark(reply, {}, ())
            job = structs.replace(job, grammar=grammar)
        return partial(self._engine.submit, job)


class _StemController:
    """Allows only tokens that agree with the stem, until all of it is written. It runs on the engine's thread."""

    def __init__(self, stem: bytes, tokens: TokensByText) -> None:
        self._tokens = tokens
        self._left = [stem]  # what is still to write, at the start and after each token

    def mask(self) -> bytes | None:
        if not (left := self._left[-1]):
            return None
        bits = bytearray(-(-len(self._tokens.pieces) // 8))  # one bit for each token id, rounded up to whole bytes
        for id_ in self._tokens.agreeing_with(left):
            bits[id_ >> 3] |= 1 << (id_ & 7)
        return bytes(bits)

    def forced(self) -> list[int]:
        return []

    def accept(self, token_id: int) -> None:
        left = self._left[-1]
        self._left.append(left and left[len(self._tokens.pieces[token_id]) :])

    def rewind(self, count: int) -> None:
        del self._left[len(self._left) - count :]
