"""An OpenAPI document of the routes and the bodies that they take."""

from collections.abc import Sequence
from importlib import metadata

import msgspec

from tabby_core.api import JsonObject, Route
from tabby_core.plugins.route_paths import openapi_path, parameter_names


def describe_routes(routes: Sequence[Route]) -> JsonObject:
    """Routes that share a path and a method become one operation, which takes any of their bodies."""
    bodies = [route.body for route in routes if route.body is not None]
    schemas, components = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(bodies, schemas, strict=True))
    paths: dict[str, JsonObject] = {}
    for route in routes:
        operations = paths.setdefault(openapi_path(route.path), {})
        operation = operations.setdefault(route.method.lower(), _operation(route))
        if route.body is not None:
            operation.setdefault("requestBody", {"content": {"application/json": {"schema": {"anyOf": []}}}})
            operation["requestBody"]["content"]["application/json"]["schema"]["anyOf"].append(schema_of[route.body])
    return {
        "openapi": "3.1.0",
        "info": {"title": "tabby-core", "version": metadata.version("tabby-core")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route) -> JsonObject:
    """Describe all of a route but its body."""
    response = {"description": "The answer, or an error in the route's protocol."}
    operation: JsonObject = {"responses": {"default": response}}
    if route.access != "public":
        operation |= {"description": f"Needs the {route.access} key.", "security": [{"key": []}]}
    if names := parameter_names(route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    return operation
