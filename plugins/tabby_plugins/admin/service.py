"""Routes that identify the server and report a key's permissions."""

from importlib import metadata

from tabby_core.api import HttpRequest, JsonObject


async def info(_request: HttpRequest) -> JsonObject:
    return {
        "version": 0.1,  # the version of this document's schema, not of the server
        "software": {"name": "tabby-core", "version": metadata.version("tabby-core")},
        "api": {"openai": {"name": "OpenAI API", "relative_url": "/v1", "version": 1}},
    }


async def permission(request: HttpRequest) -> JsonObject:
    return {"permission": "admin" if request.access == "admin" else "api"}
