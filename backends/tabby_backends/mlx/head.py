"""Makes a model compute logits only for the last tokens of a call.

mlx-lm's models compute a row for every token, and a chunk of 2,048 tokens would take a gigabyte with a large
vocabulary. So the layer that makes the logits, the head, gets only the end of its input.
"""

from typing import Any


class Head:
    """The layers that may make a model's logits. It finds them by their shape, since their names differ."""

    def __init__(self, model: Any, vocab_size: int) -> None:
        self.rows = 1  # how many rows the next call computes for each sequence
        inner = {id(module) for layer in model.layers for module in layer.modules()}
        for module in model.modules():
            if id(module) not in inner and _has_row_for_each_token(module, vocab_size):
                self._narrow(module)

    def _narrow(self, module: Any) -> None:
        """Make a layer use only the last `rows` tokens. It gets a subclass, as Python finds `__call__` on the class."""
        # A tied head is the embedding's `as_linear`. A call of the embedding itself must see every token.
        method = "as_linear" if hasattr(module, "as_linear") else "__call__"
        original = type(module)
        whole = getattr(original, method)

        def narrowed(layer: Any, hidden: Any) -> Any:
            return whole(layer, hidden[:, -self.rows :])

        module.__class__ = type(original.__name__, (original,), {method: narrowed})


def _has_row_for_each_token(module: Any, vocab_size: int) -> bool:
    """Return whether a layer, or the one that a LoRA layer wraps, has a matrix with a row for each token id."""
    parts = module.modules() if "lora_a" in module else [module]
    weights = (part["weight"] for part in parts if "weight" in part)
    return any(weight.ndim == 2 and weight.shape[0] == vocab_size for weight in weights)
