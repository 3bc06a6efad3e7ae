"""Enforcement by a grammar that the engine applies by itself."""

from functools import partial

from msgspec import structs

from tabby_core.api import Engine, Job
from tabby_core.generation.enforce.base import Enforcer, Submit
from tabby_core.generation.enforce.checked_answer import CheckedChain
from tabby_core.generation.enforce.job_chain import JobChain
from tabby_core.generation.enforce.openings import Opening
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.token_tables import TokenTables


class EngineGrammar(Enforcer):
    """Trusts the engine with all that follows the opening, except an answer with a constraint, which it checks."""

    def __init__(
        self, needs: ReplyRequirements, opening: Opening, engine: Engine, token_tables: TokenTables | None
    ) -> None:
        self.opening = opening.text
        self.stop_after_call = needs.call_required and not needs.parallel
        self._needs = needs
        self._plan = opening
        self._engine = engine
        self._token_tables = token_tables

    def bind(self, job: Job) -> Submit:
        needs, plan = self._needs, self._plan
        job = structs.replace(job, grammar=plan.grammar, constraint=plan.constraint)
        if needs.answer_constraint:
            return CheckedChain(needs, plan, self._engine, self._token_tables, job).submit
        # A spent reasoning budget needs a second job, and so does a first job that only chooses the tool.
        if needs.budget is not None or plan.choices:
            return JobChain(needs, plan, self._engine, self._token_tables, job).submit
        return partial(self._engine.submit, job)
