"""Explains prompts, raw output and tools to a person who wants to know why a call went wrong.

No generation waits for this code. All of it blocks, so it runs on a worker.
"""

from tabby_core.services.diagnosis.marks import mark_prompt
from tabby_core.services.diagnosis.output import diagnose
from tabby_core.services.diagnosis.tools import check_tools

__all__ = ["check_tools", "diagnose", "mark_prompt"]
