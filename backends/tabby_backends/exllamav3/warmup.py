"""Runs the library's warm-up passes, and turns their failures into log lines or a failed load."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


def warm_up(model: Any, cache: Any, after_each_pass: Callable[[], None], **sizes: int) -> None:
    """Raise `RuntimeError` if a pass fails that every request needs: one of a single row, or a decoding pass."""
    causes: list[str] = []
    forward = model.forward

    def recording_forward(*arguments: Any, **options: Any) -> Any:
        try:
            return forward(*arguments, **options)
        except Exception as error:
            causes.append(f"{type(error).__name__}: {error}")
            raise

    # The library catches each pass's exception and returns only the pass's label, so the causes are recorded here.
    model.forward = recording_forward
    try:
        labels = model.warmup(cache, callback=lambda *_: after_each_pass(), **sizes)
    finally:
        del model.forward

    failures = dict(zip(labels, causes, strict=False))
    for label, cause in failures.items():
        logger.warning("The warm-up pass '%s' failed: %s", label, cause)
    for label, cause in failures.items():
        if label.startswith("rows 1,") or " decode," in label:
            raise RuntimeError(f"the warm-up pass '{label}' failed, so requests would fail too: {cause}")
