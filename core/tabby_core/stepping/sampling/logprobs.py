"""Reports the model's own log probabilities, from before any sampler or mask."""

import math

import numpy as np

from tabby_core.api import IdLogprob
from tabby_core.stepping.runner import Logits
from tabby_core.stepping.sampling.row import Row, places_of_largest


@np.errstate(over="ignore", invalid="ignore")
def logprob_of(logits: Logits, token: int, alternatives: int) -> IdLogprob:
    """Return a token's logprob, with those of the `alternatives` likeliest tokens in falling order."""
    row = Row(logits)
    offset = row.best + math.log(row.total)  # the log of the sum of `exp` over all logits

    def logprob(token: int) -> float:
        return max(-math.inf, float(logits[token]) - offset)  # in this order, a NaN gives the lowest too

    top = row.largest(alternatives) if alternatives else np.arange(0)
    if len(top) < alternatives:  # impossible tokens fill the list
        top = places_of_largest(np.fmax(logits, -np.inf), alternatives)  # `fmax` turns a NaN into `-inf`
    ranked = sorted(((other, logprob(other)) for other in top.tolist()), key=lambda pair: -pair[1])
    return IdLogprob(token, logprob(token), tuple(ranked))
