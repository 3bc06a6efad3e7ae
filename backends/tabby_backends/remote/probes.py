"""Small requests that find out whether an engine takes raw prompts and grammars, and still generates."""

from msgspec import Struct

from tabby_backends.remote.client import Client
from tabby_backends.remote.engine_apis import EngineApi, GrammarSyntax, Sglang, UnknownEngine
from tabby_backends.remote.failures import DisconnectedError, RefusedRequestError, RemoteError
from tabby_backends.remote.llama_server import LlamaServer
from tabby_core.api import JsonObject

_PROMPT = "1, 2, 3,"
_ANSWER = "zq"  # no model continues the prompt in this way by itself

# Only xgrammar reads the look-ahead in the GBNF grammar, and only llguidance reads the parameter in the Lark grammar.
# The order matters, because a vLLM that chooses its backend automatically may keep that of its first constrained
# request for all clients. It prefers xgrammar, so the GBNF grammar leaves it with what it would have chosen anyway.
_GRAMMARS: dict[GrammarSyntax, str] = {
    "gbnf": f'root ::= head "."\nhead ::= "{_ANSWER}" (=".")',
    "lark": f'start: r::0x1\nr::_: "{_ANSWER}" %if bit_set(0)',
}
_SGLANG_BACKENDS: dict[str, GrammarSyntax] = {"xgrammar": "gbnf", "llguidance": "lark"}


class _ServerInfo(Struct):
    grammar_backend: str | None = None


async def find_grammar_syntax(client: Client, engine_api: type[EngineApi], model: str) -> GrammarSyntax | None:
    """Return the syntax of the grammars that the engine enforces. Raise `ApiError` if it cannot tell just now."""
    if engine_api is LlamaServer:
        return "gbnf"  # every build takes it, and a trial of Lark would abort some
    if engine_api is UnknownEngine:
        return None
    if engine_api is Sglang:
        info = await client.fetch(f"{client.root}/server_info", _ServerInfo)
        if info and info.grammar_backend:
            return _SGLANG_BACKENDS.get(info.grammar_backend)
    # An engine refuses a syntax that it cannot read. If it takes one, its token shows whether it also obeys it.
    for syntax, grammar in _GRAMMARS.items():
        try:
            text = await client.complete(_one_token_request(model) | engine_api.grammar_fields(grammar))
        except DisconnectedError:
            raise
        except (RefusedRequestError, RemoteError):
            continue
        token = text.strip()
        return syntax if token and _ANSWER.startswith(token) else None
    return None


async def takes_raw_prompts(client: Client, model: str) -> bool:
    path = f"{client.api}/completions"
    # An empty request generates nothing. Some engines answer it with a 404 because it names no model, so a real
    # request follows a 404.
    return await client.serves(path, {}) or await client.serves(path, _one_token_request(model))


async def check_replicas(client: Client) -> bool:
    """Return whether the address is a router's. Raise `ApiError` if the router has no healthy replica."""
    return await _is_served(client, "/readiness")


async def check_generation(client: Client, engine_api: type[EngineApi], model: str) -> None:
    """Wait until the engine shows that it can generate. Its /health and /v1/models answer even when it cannot."""
    # llama-server answers /slots from the loop that generates. A token would evict the prompt of a slot.
    has_route = await _is_served(client, "/slots" if engine_api is LlamaServer else "/health_generate")
    # An engine of unknown kind gets no request that no client made, as it may charge for it or load a model for it.
    if not has_route and engine_api is not UnknownEngine:
        await client.complete(_one_token_request(model))


async def _is_served(client: Client, path: str) -> bool:
    async with client.request(client.root + path) as response:
        if response.status in (500, 503):
            raise DisconnectedError(f"The remote engine is not ready: {path} answers {response.status}.", 503)
        return response.status == 200 and response.content_type != "text/html"


def _one_token_request(model: str) -> JsonObject:
    return {"model": model, "prompt": _PROMPT, "max_tokens": 1, "temperature": 0}
