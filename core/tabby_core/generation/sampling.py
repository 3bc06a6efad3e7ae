"""Works out the sampler settings that an engine gets, from those of the request and the model's presets."""

import logging
import math
from collections.abc import Iterable, Mapping, Set

from msgspec import structs

from tabby_core.api import ApiError, EngineError, Sampling
from tabby_core.api.clients.sampler_names import NEUTRAL, TUNES
from tabby_core.models.model import Model

logger = logging.getLogger(__name__)

MAX_BIAS = 1e4  # more would decide nothing further, and could overflow a half-precision logit
SEED_RANGE = 2**63  # so that a seed fits a signed 64-bit integer

_UNSET = Sampling()
_MOST_IDS = 2**31  # stands for the size of an unknown vocabulary
_CUTS = frozenset({"top_k", "top_p", "min_p", "top_a", "tfs"})  # they always keep the likeliest token
_MOST_CHARACTERS = {"banned_strings": 100_000, "dry_sequence_breakers": 1_000}  # an engine's work grows with these


def resolve_sampling(requested: Sampling, model: Model) -> Sampling:
    """Apply the presets, check the values, clear each sampler that is off, and refuse one that the engine lacks."""
    if requested == _UNSET and not (model.spec.preset.overrides or model.spec.recommended.overrides):
        return requested
    # The operator's preset comes first. What the model's makers recommend fills in what is still unset.
    given = {
        key: model.spec.recommended.apply(key, model.spec.preset.apply(key, value))
        for key, value in structs.asdict(requested).items()
    }
    if given["top_p"] == 0:  # this keeps only the likeliest token
        given |= {"top_p": None, "top_k": 1}
    if given["min_temp"] == given["max_temp"]:  # an empty range turns dynamic temperature off
        given["max_temp"] = None
    turned_on = {key: value for key, value in given.items() if not _is_off(key, value)}
    # A setting such as dry_base counts only while a sampler that it adjusts, here dry_multiplier, is on.
    values = {key: value for key, value in turned_on.items() if key not in TUNES or turned_on.keys() & TUNES[key]}
    if model.heals_tokens:  # the server does that itself
        values.pop("token_healing", None)
    if "seed" in values:
        values["seed"] %= SEED_RANGE
    if "logit_bias" in values:
        biases = values["logit_bias"]
        if not all(map(math.isfinite, biases.values())):
            raise ApiError("logit_bias must hold finite numbers", param="logit_bias")
        values["logit_bias"] = {id_: min(max(bias, -MAX_BIAS), MAX_BIAS) for id_, bias in biases.items()}
    for key in ("logit_bias", "banned_tokens", "allowed_tokens"):
        check_token_ids(values.get(key, ()), model, key)

    for key, most in _MOST_CHARACTERS.items():
        if sum(map(len, values.get(key, ()))) > most:
            raise ApiError(f"{key} has more than {most} characters in all", param=key)

    lacking = values.keys() - model.engine.samplers
    _refuse_if_asked_for(lacking - _without_effect(values), requested, model)
    for key in sorted(lacking - model.reported_samplers):
        logger.warning("The backend of %s has no sampler '%s', which is ignored", model.name, key)
    model.reported_samplers |= lacking
    return Sampling(**{key: value for key, value in values.items() if key not in lacking})


def _refuse_if_asked_for(lacking: Set[str], requested: Sampling, model: Model) -> None:
    """Refuse a sampler that the request itself turns on. A client could do nothing about one from a preset."""
    forced = {key for key, override in model.spec.preset.overrides.items() if override.force}
    asked = [key for key in sorted(lacking - forced) if not _is_off(key, getattr(requested, key))]
    if asked and model.engine.samplers:  # an engine that lists none, such as a scripted one, does not sample
        if fault := model.engine.fault():  # a remote engine that is away has not said which samplers it has
            raise EngineError(fault, status=503)
        # Name a sampler rather than a setting that adjusts it.
        named = next((key for key in asked if key not in TUNES), asked[0])
        message = f"{named} cannot be applied by the engine of '{model.name}': leave it out, or turn it off"
        raise ApiError(message, param=named, code="unsupported_parameter")


def _without_effect(values: Mapping[str, object]) -> Set[str]:
    """Return the samplers that could not change the output beside these values, so that an engine may lack them."""
    if values.get("temperature") == 0:
        return _CUTS | {"seed", "temperature_last"}
    return {"temperature_last"} if values.keys().isdisjoint(_CUTS | {"typical", "xtc_probability"}) else set()


def check_token_ids(ids: Iterable[int], model: Model, field: str) -> None:
    size = min(model.engine.vocab_size or _MOST_IDS, len(model.tokenizer.pieces) if model.tokenizer else _MOST_IDS)
    for id_ in ids:
        if not 0 <= id_ < size:
            raise ApiError(f"{field} has the token id {id_}, and the model's ids are 0 to {size - 1}", param=field)


def _is_off(key: str, value: object) -> bool:
    """Return whether this value of a sampler, or of a setting that adjusts one, is the same as giving none."""
    if value is None:
        return True
    if key == "seed" or key in TUNES:  # here 0 is a real value, except for the four below
        return key in ("temperature_last", "penalty_range", "repetition_decay", "dry_range") and not value
    return value == NEUTRAL.get(key) or (not value and key != "temperature")  # a temperature of 0 means greedy
