"""The request fields of llama-server, and what makes up for two of its quirks.

It takes no stop token ids. Each of its events is one token, so `CompletionStreamReader` stops at an added token by its
text, and at any other by the id that comes with its logprobs.

When it cannot compile a grammar, it answers without one and tells only its own log. So each new constraint that a
client wrote is tried first, on one token.
"""

import re
from collections import deque

import msgspec

from tabby_backends.remote.engine_apis import COMMON_SAMPLERS, Complete, EngineApi
from tabby_backends.remote.schema_subset import fit_schema
from tabby_core.api import ApiError, Constraint, Job, JsonObject, ModelFacts

_BAIT = "@"  # no JSON begins with it
_LOWEST_BIAS = -1e4
_REMEMBERED_CONSTRAINTS = 1024
_ROOT = re.compile(r"(?<![\w-])root(?![\w-])")


class LlamaServer(EngineApi):
    """llama-server's fields, with its own names for the samplers."""

    name = "llama-server"
    owner = "llamacpp"
    samplers = COMMON_SAMPLERS | {
        *("temperature_last", "typical", "penalty_range", "ban_eos_token", "xtc_probability", "xtc_threshold"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
    }
    constraints = frozenset({"json_schema", "grammar"})

    def __init__(self, facts: ModelFacts) -> None:
        super().__init__(facts)
        self._added = {token.id: text for text, token in facts.added_tokens.items()}
        self._enforced: deque[int] = deque(maxlen=_REMEMBERED_CONSTRAINTS)  # digests of those that passed a trial

    @classmethod
    def grammar_fields(cls, grammar: str) -> JsonObject:
        """Hand a Lark grammar to llguidance. One comes only if the config says that this build has that library."""
        return {"grammar": f"%llguidance {{}}\n{grammar}" if grammar.startswith("start:") else grammar}

    def tokenize_request(self, text: str) -> JsonObject | None:
        return {"content": text, "add_special": self._lacks_bos(text), "parse_special": True}

    def stop_texts(self, job: Job) -> frozenset[str]:
        return frozenset(self._added[token_id] for token_id in job.stop_token_ids if token_id in self._added)

    async def verify(self, constraint: Constraint, complete: Complete, scope: str) -> None:
        """Push the model towards the bait, a first token that the constraint forbids, and see whether it comes out."""
        await super().verify(constraint, complete, scope)
        fields = self._constrain(constraint)
        digest = hash((scope, msgspec.json.encode(fields)))  # with the scope, so timing reveals no other key's schema
        if digest in self._enforced:
            return
        if constraint.kind == "grammar":  # it might allow the bait, so it gets a new first rule
            fields = {"grammar": 'root ::= "a" root0\n' + _ROOT.sub("root0", str(constraint.value))}
        trial = {"prompt": "a", "max_tokens": 1, "temperature": 0, "logit_bias": [[_BAIT, 1000]]}
        first_token = await complete(trial | fields)
        if first_token.strip() == _BAIT:
            raise ApiError(f"This model's remote engine ({self.name}) cannot compile the {constraint.kind}.")
        self._enforced.append(digest)

    def _own_fields(self, job: Job, prompt: list[int] | str, max_tokens: int) -> JsonObject:
        sampling = job.sampling
        whole_length = len(prompt) + max_tokens  # as a penalty's range, this covers the whole sequence
        truncation = ["top_k", "top_p", "min_p", "typ_p", "xtc"]
        order = [*truncation, "temperature"] if sampling.temperature_last else ["temperature", *truncation]
        banned = list(sampling.banned_tokens or ())
        if sampling.ban_eos_token:
            banned += job.stop_token_ids
        # llama-server aborts if a grammar and the bans leave no token, so under a grammar a ban is only a strong bias.
        has_grammar = bool(job.grammar or job.constraint)
        ban = _LOWEST_BIAS if has_grammar else False  # A bias of False is an outright ban.
        biases = {token: max(bias, _LOWEST_BIAS) for token, bias in (sampling.logit_bias or {}).items()}
        biases |= dict.fromkeys(banned, ban)
        stop_texts = self.stop_texts(job)
        needs_ids = len(stop_texts) < len(job.stop_token_ids)  # the other stop tokens show only in the logprobs
        return {
            # llama-server leaves a special token out of the text unless it is listed here.
            "preserved_tokens": sorted(stop_texts.union(job.keep_tokens or ())),
            "logprobs": (job.logprobs or 1) if job.logprobs is not None or needs_ids else None,  # 0 would mean none
            "cache_salt": None,  # llama-server has no salt, so `LlamaSlots` keeps scopes apart
            "return_progress": True,  # events during prefill, which keep the read timeout away
            "samplers": ["penalties", "dry", *order],
            "top_k": sampling.top_k or 0,
            "typical_p": 1.0 if sampling.typical is None else sampling.typical,
            "seed": None if sampling.seed is None else sampling.seed % (2**32 - 1),  # 2**32 - 1 means random
            "repeat_penalty": sampling.repetition_penalty or 1.0,
            "repeat_last_n": min(sampling.penalty_range or whole_length, whole_length),
            "logit_bias": biases or None,
            "ignore_eos": bool(sampling.ban_eos_token) and not has_grammar,
            "dry_multiplier": sampling.dry_multiplier or 0.0,
            "dry_base": sampling.dry_base,
            "dry_allowed_length": sampling.dry_allowed_length,
            "dry_penalty_last_n": min(sampling.dry_range or whole_length, whole_length),
            "dry_sequence_breakers": sampling.dry_sequence_breakers or None,
            "xtc_probability": sampling.xtc_probability or 0.0,
            "xtc_threshold": sampling.xtc_threshold,
            "dynatemp_range": 0.0,  # These two are turned off, in case llama-server's flags have turned them on.
            "mirostat": 0,
        }

    def _constrain(self, constraint: Constraint) -> JsonObject:
        if constraint.kind == "grammar":
            return {"grammar": constraint.value}
        return {"json_schema": fit_schema(constraint.value, strict=constraint.strict)}
