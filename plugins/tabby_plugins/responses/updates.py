"""Applies `configuration_update` items, with which a history changes its tools, its effort and its answer's format."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from tabby_core.api import ApiError, JsonObject, read_field, unsupported_field
from tabby_plugins.common.fields import with_fields
from tabby_plugins.responses.tools import DeclaredTools, ToolReference


class _Reasoning(Struct):
    effort: str | UnsetType | None = UNSET  # None restores the model's default
    experimental: Any = None


class _ToolEntry(Struct):
    definition: JsonObject | None = None
    reference: ToolReference | None = None


class _ToolUpdate(Struct, forbid_unknown_fields=True):
    replace: list[_ToolEntry] | None = None
    add: list[_ToolEntry] | None = None
    remove: list[ToolReference] | None = None


class ConfigurationUpdate(Struct):
    """One `configuration_update` item."""

    reasoning: _Reasoning | None = None
    text: JsonObject | None = None
    tools: _ToolUpdate | None = None

    @classmethod
    def of(cls, item: JsonObject, field: str) -> "ConfigurationUpdate":
        update = read_field(item, cls, field)
        if update.reasoning and update.reasoning.experimental:
            raise unsupported_field(f"{field}.reasoning.experimental", "this server ends a turn with its reply")
        return update

    def change_tools(self, declared_tools: DeclaredTools, field: str) -> None:
        update = self.tools or _ToolUpdate()
        if update.replace is not None:
            if update.add or update.remove:
                raise ApiError(f"{field}: replace cannot be used with add or remove", param=field, code="invalid_value")
            declared_tools.withdraw_all()
        for reference in update.remove or ():
            declared_tools.withdraw(reference)
        list_name = "add" if update.replace is None else "replace"
        for entry, place in with_fields(update.replace or update.add, f"{field}.{list_name}"):
            if entry.definition:
                declared_tools.declare_one(entry.definition, f"{place}.definition")
            elif entry.reference:
                declared_tools.restore(entry.reference, f"{place}.reference")
            else:
                raise ApiError(f"{place}: give a definition or a reference", param=place, code="invalid_value")
