"""Chooses the variables that a chat template is rendered with.

Templates differ in how they turn reasoning on and set its effort. A request or the config uses the usual names, such as
`enable_thinking` and `reasoning_effort`, and this module translates them to the template's own names and values.
"""

import re
from collections.abc import Mapping

from tabby_core.api import Conversation, JsonObject
from tabby_core.prompt.effort import OFF_LEVELS, EffortLevels
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.prompt.probe import QUESTION, Probe

_SWITCH_VALUES: tuple[tuple[object, object], ...] = ((True, False), ("thinking", "chat"), ("enabled", "disabled"))
_USUAL_SWITCHES = ("enable_thinking", "thinking", "thinking_mode")
_MIGHT_SWITCH = re.compile("(think(ing)?+|reasoning)(?!_(effort|strength|level|content))")


class Variables:
    """Lays a request's variables over the defaults, and the forced ones over both. Worker threads share it."""

    def __init__(self, probe: Probe, effort_name: str, defaults: JsonObject, forced: JsonObject) -> None:
        """`effort_name` is the usual name of the effort's variable in this model family's templates."""
        self._reserved = probe.template.reserved_names
        self._switches = _find_switches(probe)
        switched_on = {name: on for name, (on, _) in self._switches.items()}
        self._effort = EffortLevels(probe, effort_name, switched_on)
        # For a template without a switch, turning reasoning on means choosing a level: the default, or else medium.
        usual_effort = defaults.get(self._effort.variable, defaults.get("reasoning_effort", "none"))
        self._effort_when_on = "medium" if usual_effort in OFF_LEVELS else usual_effort
        self.thinking_on = self._layer({"enable_thinking": True})
        deciding = {*_USUAL_SWITCHES, *self._switches, "reasoning_effort", self._effort.variable}
        self._defaults_decide_thinking = not deciding.isdisjoint(defaults)
        self._defaults = self._layer(defaults)
        self._forced = self._layer(forced)

    def of(self, conversation: Conversation, escaper: ControlTokenEscaper) -> JsonObject:
        """Return the variables for one request, with the control tokens in the client's values escaped."""
        thinking = conversation.thinking
        if thinking is None and conversation.thinks_by_default and not self._defaults_decide_thinking:
            thinking = True
        fields = {"enable_thinking": thinking, "reasoning_effort": conversation.reasoning_effort}
        given = {name: value for name, value in fields.items() if value is not None}
        requested: JsonObject = escaper.value(self._layer(given) | self._layer(conversation.template_vars))
        return self._defaults | requested | self._forced

    def _layer(self, given: Mapping[str, object]) -> JsonObject:
        """Return the given variables, plus the template's own names and values for the switch and the effort."""
        effort = self._effort
        switch = _switch_in(given)
        level = given.get(effort.variable, given.get("reasoning_effort"))
        if switch is None and level in OFF_LEVELS:
            switch = False
        # Some templates have no switch, and take "none" as a level instead.
        if switch is False and effort.off:
            level = effort.off
        elif switch and level is None and effort.is_off_by_default:
            level = self._effort_when_on
        variables: dict[str, object] = {}
        if switch is not None:
            variables = {name: on if switch else off for name, (on, off) in self._switches.items()}
        variables.update(given)
        if level is not None:
            variables[effort.variable] = effort.nearest(level)
        return {name: value for name, value in variables.items() if name not in self._reserved}


def thinking_on(probe: Probe) -> JsonObject:
    """Return the variables that turn this template's thinking on, before a format has named its effort variable."""
    return Variables(probe, "reasoning_effort", {}, {}).thinking_on


def _switch_in(given: Mapping[str, object]) -> bool | None:
    """Return whether these variables turn thinking on or off, under any of its usual names."""
    for name in reversed(_USUAL_SWITCHES):
        for on, off in _SWITCH_VALUES:
            if name in given and given[name] in (on, off):
                return given[name] == on
    return None


def _find_switches(probe: Probe) -> dict[str, tuple[object, object]]:
    """Return the variables that turn reasoning on or off and so change the prompt, with their on and off values."""
    switches = {}
    for name in sorted(filter(_MIGHT_SWITCH.search, probe.template.variables)):
        for on, off in _SWITCH_VALUES:
            prompt_on = probe.render(QUESTION, tools=False, variables={name: on})
            prompt_off = probe.render(QUESTION, tools=False, variables={name: off})
            if prompt_on and prompt_off and prompt_on != prompt_off:
                switches[name] = (on, off)
                break
    return switches
