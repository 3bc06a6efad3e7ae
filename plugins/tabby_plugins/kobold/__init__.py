"""KoboldAI's API under /api, with KoboldCpp's additions. `network.api_servers: [Kobold]` turns it on."""

from functools import partial
from typing import Literal

from tabby_core.api import ApiError, HttpRequest, JsonObject, Models, RawPrompt, Route, Services, Span, hookimpl
from tabby_plugins.kobold.generating import GenerationHandlers
from tabby_plugins.kobold.request import GenerateRequest, GenkeyRequest, TokenCountRequest

# Front ends choose the features that they use by these versions, which are the ones that TabbyAPI reports.
_FIXED_REPLIES: dict[tuple[Literal["GET", "PUT"], str], JsonObject] = {
    ("GET", "v1/info/version"): {"result": "1.2.5"},
    ("GET", "extra/version"): {"result": "KoboldCpp", "version": "1.74"},
    ("GET", "v1/config/soft_prompts_list"): {"values": []},
    ("GET", "v1/config/soft_prompt"): {"value": ""},
    ("PUT", "v1/config/soft_prompt"): {},
}
_CONTEXT_PATHS = ("v1/config/max_length", "v1/config/max_context_length", "extra/true_max_context_length")


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    if "kobold" not in services.config.api_servers:
        return []
    handlers = GenerationHandlers(services)
    routes = [
        Route("POST", "v1/generate", handlers.generate, body=GenerateRequest),
        Route("POST", "extra/generate/stream", handlers.stream, body=GenerateRequest),
        Route("GET", "extra/generate/check", handlers.check, body=GenkeyRequest),
        Route("POST", "extra/generate/check", handlers.check, body=GenkeyRequest),
        Route("POST", "extra/abort", handlers.abort, body=GenkeyRequest),
        Route("POST", "extra/tokencount", partial(_count_tokens, services), body=TokenCountRequest),
        Route("GET", "v1/model", partial(_model_name, services.models)),
        *(Route("GET", path, partial(_context_length, services.models)) for path in _CONTEXT_PATHS),
        *(Route(method, path, partial(_fixed, reply)) for (method, path), reply in _FIXED_REPLIES.items()),
    ]
    # Each route goes under /api, needs a user's key and has Kobold's errors. One under v1/ is under latest/ too.
    return [
        Route(route.method, f"/api/{path}", route.handler, "user", route.body, _kobold_error)
        for route in routes
        for path in dict.fromkeys((route.path, route.path.replace("v1/", "latest/")))
    ]


def _kobold_error(error: ApiError) -> JsonObject:
    kind = error.code or ("server_error" if error.status >= 500 else "bad_input")
    return {"detail": {"msg": error.message, "type": kind}}


async def _count_tokens(services: Services, http: HttpRequest) -> JsonObject:
    body: TokenCountRequest = http.body
    ids = await services.tokenize(RawPrompt((Span(body.prompt, trusted=True),), add_bos=body.special))
    return {"value": len(ids), "ids": ids}


async def _model_name(models: Models, _http: HttpRequest) -> JsonObject:
    return {"result": f"tabbyAPI/{(await models.describe()).name}"}


async def _context_length(models: Models, _http: HttpRequest) -> JsonObject:
    return {"value": (await models.describe()).context_length}


async def _fixed(reply: JsonObject, _http: HttpRequest) -> JsonObject:
    return reply
