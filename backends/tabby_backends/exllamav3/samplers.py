"""Turns `Sampling` into the library's chain of sampler steps."""

from typing import Any

from exllamav3.generator.sampler import custom as steps

from tabby_core.api import Sampling

# This range is longer than any context, and the sum of two such ranges still fits the kernels' 32-bit integers.
EVERYTHING = 10**8
COLDEST = 1e-4  # A lower temperature is treated as 0, because dividing by it could overflow.


class SamplerChain(steps.CustomSampler):  # type: ignore[misc]
    """One job's sampler. Its steps are in the order that the library can fuse into a single kernel."""

    def __init__(self, sampling: Sampling, prompt_length: int, tokenizer: Any) -> None:
        self._prompt_length = prompt_length
        # Penalties apply in full to the last `_sustain` tokens, and fade out over the `_decay` tokens before those.
        self._sustain = min(sampling.penalty_range or EVERYTHING, EVERYTHING)
        self._decay = min(sampling.repetition_decay or 0, EVERYTHING)
        self._counted = steps.SS_PresFreqP(sampling.presence_penalty or 0.0, sampling.frequency_penalty or 0.0)
        super().__init__(
            [
                steps.SS_LogitBias(sampling.logit_bias or {}),
                steps.SS_RepP(sampling.repetition_penalty or 1.0, self._sustain, self._decay),
                self._counted,
                *_dry(sampling, tokenizer),
                *_choice(sampling, tokenizer),
            ]
        )
        # The library samples a whole draft ahead unless this is set, and adaptive-P would remember the rejected part.
        self.reqs_past_ids: bool = self.reqs_past_ids or _given(sampling.adaptive_target, 1.0) < 1

    def forward(self, logits: Any, sequence_ids: Any, *rest: Any, **options: Any) -> Any:
        if sequence_ids is not None:
            # As in OpenAI's API, the presence and frequency penalties count the output, and not the prompt.
            generated = sequence_ids.shape[-1] - self._prompt_length
            self._counted.sustain_range = min(self._sustain, generated)
            self._counted.decay_range = min(self._decay, generated - self._counted.sustain_range)
        return super().forward(logits, sequence_ids, *rest, **options)


def _dry(sampling: Sampling, tokenizer: Any) -> list[Any]:
    """Return the step for DRY, a penalty on tokens that would extend a repeated sequence, or none if it is off."""
    if not sampling.dry_multiplier:
        return []
    breakers = None
    if sampling.dry_sequence_breakers is not None:
        spelled = tuple(filter(None, sampling.dry_sequence_breakers))  # An empty string would match every token.
        breakers = steps.dry_sequence_breaker_tokens(tokenizer, spelled)
    base = _given(sampling.dry_base, 1.75)
    allowed_length = min(_given(sampling.dry_allowed_length, 2), EVERYTHING)
    return [steps.SS_DRY(sampling.dry_multiplier, base, allowed_length, sampling.dry_range or 0, breakers, tokenizer)]


def _choice(sampling: Sampling, tokenizer: Any) -> list[Any]:
    """Return the steps that pick a token from the penalised logits. An `adaptive_target` of 1 turns adaptive-P off."""
    temperature = _given(sampling.temperature, 1.0)
    if temperature < COLDEST:
        return [steps.SS_Argmax()]

    cuts = [
        steps.SS_MinP(sampling.min_p or 0.0),
        steps.SS_TopK(sampling.top_k or 0),
        steps.SS_TopP(_given(sampling.top_p, 1.0)),
    ]
    if sampling.xtc_probability:
        cuts.append(steps.SS_XTC(sampling.xtc_probability, _given(sampling.xtc_threshold, 0.1), tokenizer=tokenizer))
    scale = steps.SS_Temperature(temperature)
    target = _given(sampling.adaptive_target, 1.0)
    draw = steps.SS_AdaptiveP(target, _given(sampling.adaptive_decay, 0.9)) if target < 1 else steps.SS_Sample()
    return [*cuts, scale, draw] if sampling.temperature_last else [scale, *cuts, draw]


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
