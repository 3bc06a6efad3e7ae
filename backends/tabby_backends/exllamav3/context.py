"""Chooses the context length and the cache size, and stretches the rotary embedding (RoPE) to reach that length."""

import logging
from typing import Any

from tabby_backends.exllamav3.settings import ExLlamaV3Settings, RopeAlpha, whole_pages

logger = logging.getLogger(__name__)


def choose_sizes(settings: ExLlamaV3Settings, trained_length: int, default_limit: int) -> tuple[int, int]:
    """Return the context length and the cache size. `default_limit` bounds both if the settings name neither."""
    asked = settings.max_seq_len
    scaled_length = int(trained_length * settings.rope_scale)
    cache_size = whole_pages(settings.cache_size or asked or min(2 * scaled_length, default_limit))
    return min(asked or scaled_length, cache_size), cache_size


def stretch_rope(config: Any, length: int, scale: float, alpha: RopeAlpha) -> None:
    """Divide the positions by `scale`, and raise the frequencies' base by NTK `alpha`, before the model is built."""
    config.override_dynamic_seq_len(length)  # A model such as Phi chooses one of two sets of factors by this.
    if not isinstance(alpha, float | int):
        # The automatic alpha is what dynamic NTK scaling with a factor of 2 gives at the longest sequence.
        alpha = max(1.0, 2 * length / (config.max_position_embeddings * scale) - 1)
    if scale == alpha == 1:
        return

    rope = getattr(config, "rope_settings", None)
    scaling = rope.rope_scaling if rope and rope.rope_scaling else {}
    scaling_type = scaling.get("rope_type", scaling.get("type"))
    if rope is None or (rope.override_type or scaling_type) not in (None, "default"):
        logger.warning(
            "%s has a rope scaling of its own, made for %d tokens: rope_scale and rope_alpha do not apply",
            config.directory,
            config.max_position_embeddings,
        )
        return
    width = rope.rotary_dim or int(rope.head_dim * rope.partial_rotary_factor)
    rope.rope_theta *= alpha ** (width / (width - 2))  # This makes the lowest frequency `alpha` times lower.
    rope.rope_scaling = scaling | {"rope_type": "linear", "factor": scale}
    logger.info("%s runs with rope_scale %g and rope_alpha %g", config.directory, scale, alpha)
