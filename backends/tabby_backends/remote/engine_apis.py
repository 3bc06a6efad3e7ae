"""Turns a job into the request fields that each kind of engine takes.

Samplers that are off are sent at their neutral values: llama-server's defaults truncate, and vLLM takes its own from
the model's generation_config.json. All three engines ignore fields that they do not know.
"""

import re
from collections.abc import Awaitable, Callable
from typing import ClassVar, Literal

from tabby_backends.remote.schema_subset import fit_schema
from tabby_core.api import ApiError, Constraint, Job, JsonObject, ModelFacts

COMMON_SAMPLERS = frozenset(
    {"temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "banned_tokens"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
GrammarSyntax = Literal["gbnf", "lark"]
Complete = Callable[[JsonObject], Awaitable[str]]

# Past these counts, vLLM's V2 model runner raises an error inside its worker, which stops the whole engine.
_MAX_LISTED_TOKENS = 1024
_MAX_STOP_TOKENS = 128
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


class EngineApi:
    """The fields that vLLM takes. A subclass changes what differs for its engine."""

    name: ClassVar[str]  # in the config
    owner: ClassVar[str | None] = None  # its `owned_by` in /v1/models
    samplers: ClassVar[frozenset[str]] = COMMON_SAMPLERS | {"min_tokens", "ban_eos_token"}
    constraints: ClassVar[frozenset[str]] = frozenset({"json_schema", "regex", "grammar"})
    may_be_vllm: ClassVar[bool] = False

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts

    @classmethod
    def grammar_fields(cls, grammar: str) -> JsonObject:
        return {"structured_outputs": {"grammar": grammar}}

    def tokenize_request(self, text: str) -> JsonObject | None:
        """Return the body for /tokenize, or None if the engine has no such route."""
        return {"prompt": text, "add_special_tokens": self._lacks_bos(text)}

    def request(self, job: Job, prompt: list[int] | str, max_tokens: int) -> JsonObject:
        """Return the body for /v1/completions. A subclass's `_own_fields` override these, and None removes a field."""
        sampling = job.sampling
        bans = dict.fromkeys(sampling.banned_tokens or (), -100.0)
        biases = (sampling.logit_bias or {}) | bans
        min_tokens = min(sampling.min_tokens or 0, max_tokens) or None
        if sampling.ban_eos_token:  # `ignore_eos` would still let a stop token be written, but `min_tokens` bans it.
            min_tokens = max_tokens
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "add_special_tokens": isinstance(prompt, str) and self._lacks_bos(prompt),
            "skip_special_tokens": job.keep_tokens is None,
            "spaces_between_special_tokens": False,
            "stop_token_ids": sorted(job.stop_token_ids),
            "logprobs": job.logprobs,
            "cache_salt": job.cache_scope or None,  # so that no API key reuses the cached prompts of another
            "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": 1.0 if sampling.top_p is None else max(sampling.top_p, 1e-6),  # the engines refuse 0
            "min_p": sampling.min_p or 0.0,
            "seed": sampling.seed,
            "frequency_penalty": sampling.frequency_penalty or 0.0,
            "presence_penalty": sampling.presence_penalty or 0.0,
            "repetition_penalty": sampling.repetition_penalty or 1.0,
            "logit_bias": biases or None,
            "min_tokens": min_tokens,
        } | self._own_fields(job, prompt, max_tokens)
        if job.constraint:
            body |= self._constrain(job.constraint)
        elif job.grammar:  # which covers the whole reply
            body |= self.grammar_fields(job.grammar)
        if self.may_be_vllm:
            _check_counts(body)
        return {key: value for key, value in body.items() if value is not None}

    def stop_texts(self, job: Job) -> frozenset[str]:
        """Return the stop tokens that the engine writes as text, and may not stop at by itself."""
        return frozenset()

    async def verify(self, constraint: Constraint, complete: Complete, scope: str) -> None:
        """Refuse a constraint that the engine would not enforce. `complete` gives the engine's answer to a request."""
        if constraint.kind not in self.constraints:
            raise ApiError(f"This model's remote engine ({self.name}) cannot enforce a {constraint.kind}.")
        # An llguidance grammar aborts a llama-server that was built without that library.
        grammar = str(constraint.value) if constraint.kind == "grammar" else None
        if grammar is not None and ("%llguidance" in grammar or not _GBNF_ROOT.search(grammar)):
            raise ApiError("A remote engine takes only GBNF grammars, with a rule named root.", param="grammar_string")

    def _own_fields(self, job: Job, prompt: list[int] | str, max_tokens: int) -> JsonObject:
        return {}

    def _constrain(self, constraint: Constraint) -> JsonObject:
        if constraint.kind != "json_schema":
            return {"structured_outputs": {constraint.kind: constraint.value}}
        # An engine refuses a keyword that it lacks, so a schema that is not strict gets only the common ones.
        schema = constraint.value if constraint.strict else fit_schema(constraint.value, strict=False)
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def _lacks_bos(self, text: str) -> bool:
        bos = self._facts.named_tokens.get("bos_token")
        return not (bos and text.startswith(bos))


class Vllm(EngineApi):
    """vLLM, which can also be held to a list of tokens."""

    name = "vllm"
    owner = "vllm"
    samplers = EngineApi.samplers | {"allowed_tokens"}
    may_be_vllm = True

    def _own_fields(self, job: Job, prompt: list[int] | str, max_tokens: int) -> JsonObject:
        return {"allowed_token_ids": job.sampling.allowed_tokens or None}


class Sglang(EngineApi):
    """SGLang's fields, which hold a grammar in `ebnf` and a pattern in `regex`."""

    name = "sglang"
    owner = "sglang"

    @classmethod
    def grammar_fields(cls, grammar: str) -> JsonObject:
        return {"ebnf": grammar}

    def _constrain(self, constraint: Constraint) -> JsonObject:
        if constraint.kind == "json_schema":
            return super()._constrain(constraint)
        return {"regex" if constraint.kind == "regex" else "ebnf": constraint.value}


class UnknownEngine(EngineApi):
    """An engine whose kind a proxy hides. It gets all three engines' names for the fields that parsing needs."""

    name = "unknown kind"
    samplers = COMMON_SAMPLERS
    constraints = frozenset()
    may_be_vllm = True

    @classmethod
    def grammar_fields(cls, grammar: str) -> JsonObject:
        return Vllm.grammar_fields(grammar) | Sglang.grammar_fields(grammar) | {"grammar": grammar}

    def tokenize_request(self, text: str) -> JsonObject | None:
        return None

    def _own_fields(self, job: Job, prompt: list[int] | str, max_tokens: int) -> JsonObject:
        return {
            "preserved_tokens": job.keep_tokens,
            "repeat_penalty": job.sampling.repetition_penalty or 1.0,
            "cache_prompt": False if job.cache_scope else None,  # it may be a llama-server, which has no salt
        }


def _check_counts(body: JsonObject) -> None:
    """Refuse a request that lists so many tokens that it would stop a vLLM."""
    for field, param, names, limit in (
        ("logit_bias", "logit_bias", "logit_bias and banned_tokens together", _MAX_LISTED_TOKENS),
        ("allowed_token_ids", "allowed_tokens", "allowed_tokens", _MAX_LISTED_TOKENS),
        ("stop_token_ids", "stop", "stop", _MAX_STOP_TOKENS),
    ):
        count = len(body.get(field) or ())
        if count > limit:
            raise ApiError(f"This model's engine takes at most {limit} tokens in {names}, not {count}.", param=param)
