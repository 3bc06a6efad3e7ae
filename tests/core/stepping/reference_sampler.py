"""What docs/backends/step-loop.md says of the samplers, written plainly and with no thought of speed."""

from collections import Counter

import numpy as np


def penalised(logits, sampling, history, generated):
    logits = logits.astype(np.float64)
    for token, bias in (sampling.logit_bias or {}).items():
        logits[token] += bias
    recent = list(history)[-(sampling.penalty_range or len(history)) :]
    if factor := sampling.repetition_penalty:
        for token in set(recent):
            logits[token] = logits[token] / factor if logits[token] > 0 else logits[token] * factor
    for token, count in Counter(recent[-generated:] if generated else ()).items():
        logits[token] -= count * (sampling.frequency_penalty or 0) + (sampling.presence_penalty or 0)
    return logits


def distribution(logits, sampling, history=(0,), generated=0, mask=None, stops=(), refused=()):
    """Return each token's probability. `mask` is a set of ids."""
    logits = penalised(logits, sampling, history, generated)
    tokens = set(range(len(logits)) if mask is None else mask)
    tokens = (tokens & set(sampling.allowed_tokens or tokens)) - set(sampling.banned_tokens or ()) or tokens & {*stops}
    if sampling.ban_eos_token or generated < (sampling.min_tokens or 0):
        tokens = tokens - set(stops) or tokens
    tokens = tokens - set(refused) or tokens
    tokens = sorted((token for token in tokens if logits[token] > -np.inf), key=lambda token: (-logits[token], token))

    temperature = 1 if sampling.temperature is None else sampling.temperature
    if temperature == 0:
        tokens, temperature = tokens[:1], 1
    early = 1 if sampling.temperature_last else temperature
    tokens = np.array(tokens[: sampling.top_k or None])
    if sampling.top_p is not None:
        tokens = _start_holding(tokens, _softmax(logits[tokens], early), sampling.top_p)
    if sampling.min_p is not None:
        chances = _softmax(logits[tokens], early)
        tokens = tokens[chances >= sampling.min_p * chances.max()]
    if sampling.typical is not None:
        chances = _softmax(logits[tokens], early)
        surprises = -np.log(np.maximum(chances, 1e-300))
        order = np.argsort(np.abs(surprises - chances @ surprises), kind="stable")
        tokens = _start_holding(tokens[order], chances[order], sampling.typical)
    result = np.zeros(len(logits))
    result[tokens] = _softmax(logits[tokens], temperature)
    return result


def _softmax(logits, temperature):
    weights = np.exp((logits - logits.max()) / temperature)
    return weights / weights.sum()


def _start_holding(tokens, chances, share):
    return tokens[: 1 + np.count_nonzero(chances.cumsum() < share)]
