"""Finds which levels of reasoning effort a template knows, and maps any other level to the nearest of them.

Templates treat a level that they lack in one of three ways: they raise an error, they print the word as it is, or they
silently use their default. Rendering a short prompt with each level, and with a made-up one, tells these apart.
"""

import re

from tabby_core.api import JsonObject
from tabby_core.prompt.probe import QUESTION, Probe

OFF_LEVELS = ("none", "no_think")
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")

_USUAL_LEVELS = ("low", "medium", "high")
_MADE_UP = "Qlevel"
_VARIABLE = re.compile("(reasoning|thinking)_(effort|strength|level)")


class EffortLevels:
    """The levels of reasoning effort that one template knows. `Variables` makes it, and it never changes."""

    def __init__(self, probe: Probe, usual_variable: str, thinking_on: JsonObject) -> None:
        """`thinking_on` has the variables that turn reasoning on."""
        names = probe.template.variables
        other_variable = min(filter(_VARIABLE.fullmatch, names), default=usual_variable)
        self.variable = usual_variable if usual_variable in names else other_variable

        def render(level: str) -> str:
            return probe.render(QUESTION, tools=False, variables=thinking_on | {self.variable: level})

        prompts = {level: render(level) for level in (*OFF_LEVELS, *LEVELS)} if self.variable in names else {}
        made_up_prompt = render(_MADE_UP) if prompts else ""
        named = {level for level in prompts if re.search(f"['\"]{level}['\"]", probe.template.source)}
        if _MADE_UP in made_up_prompt:  # it prints any word, so rendering cannot show which levels the model knows
            known = named | set(_USUAL_LEVELS)
        else:  # a level that renders like the made-up one got the default, so it counts only if the source names it
            accepted = {level for level, prompt in prompts.items() if prompt}
            known = {level for level in accepted if prompts[level] != made_up_prompt or level in named}
        self._levels = [level for level in LEVELS if level in known]
        if self._levels and made_up_prompt and all(prompts[level] != made_up_prompt for level in self._levels):
            # The template's default differs from every level that it names, so treat it as a level below them.
            lower = [level for level in ("medium", "low") if LEVELS.index(level) < LEVELS.index(self._levels[0])]
            self._levels = lower[:1] + self._levels

        self.off = next((level for level in OFF_LEVELS if level in known), None)  # its level for no reasoning
        default_prompt = probe.render(QUESTION, tools=False, variables=thinking_on)
        self.is_off_by_default = self.off is not None and bool(self._levels) and prompts[self.off] == default_prompt

    def nearest(self, level: object) -> object:
        """Return the template's nearest level, or the higher of two that tie. Return an unknown value unchanged."""
        word = level.lower() if isinstance(level, str) else None
        if word in OFF_LEVELS:
            return self.off or next(iter(self._levels), level)
        if word not in LEVELS or not self._levels:
            return level
        return min(reversed(self._levels), key=lambda known: abs(LEVELS.index(known) - LEVELS.index(word)))
