"""Enforcement on an engine that asks the server, at each step, which tokens may come next."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from tabby_core.api import ApiError, Job
from tabby_core.generation.enforce.base import Enforcer, Submit
from tabby_core.generation.enforce.checked_answer import CheckedChain
from tabby_core.generation.enforce.controller import MaskController
from tabby_core.generation.enforce.grammars import compile_grammars
from tabby_core.generation.enforce.openings import Opening
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.model import Model
from tabby_core.models.token_tables import TokenTables


class TokenMasks(Enforcer):
    """Compiles a request's grammars once, and gives each of its jobs a `MaskController`."""

    def __init__(self, needs: ReplyRequirements, model: Model, token_tables: TokenTables) -> None:
        if not model.chat.stop_ids:
            raise ApiError(f"the model '{model.name}' names no stop token, so no grammar can end its output")
        self._needs = needs
        self._engine = model.engine
        self._token_tables = token_tables
        self._grammars = compile_grammars(needs, token_tables.compiler)

    def bind(self, job: Job) -> Submit:
        needs = self._needs
        job = structs.replace(job, controller=MaskController(needs, self._grammars, self._token_tables.compiler))
        if needs.answer_constraint and needs.tools:
            # The reply may be a call or the answer. A call's grammar lets any text follow a mistake in its syntax, and
            # the parser may read that text as content. So the answer is checked against its constraint too.
            needs = replace(needs, budget=None)  # the controller already enforces the reasoning budget
            return CheckedChain(needs, Opening(), self._engine, self._token_tables, job).submit
        return partial(self._engine.submit, job)
