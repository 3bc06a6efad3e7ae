"""A prompt is reused only for the key that sent it, on every route."""

import pytest

from tabby_core.api import Route, hookimpl
from tabby_core.models.files.tokenizer import JsonTokenizer
from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.syntax.grammar import cache
from tabby_core.testing import ScriptedBackend
from tests.support.client import function_tool
from tests.support.images import data_url
from tests.support.models import model_folder
from tests.support.team import CountingBackend, key_of, team_server

CHAT = "/v1/chat/completions"


def said(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


BODIES = {
    CHAT: said,
    "/v1/messages": said,
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/api/chat": lambda text: said(text) | {"model": "model", "stream": False, "options": {"num_predict": 1}},
    "/api/v1/generate": lambda text: {"prompt": text, "max_length": 1},
    "/infill": lambda text: {"input_prefix": text, "input_suffix": "\n", "n_predict": 1},
    "/v1beta/completions": lambda text: {"segments": {"prefix": text}},
}


class Squares:
    """A plugin with a cache of its own, which tells how often it has had to compute."""

    @hookimpl
    def tabby_routes(self):
        computed = []
        square = scoped_lru_cache(8)(lambda number: computed.append(number) or number**2)

        async def answer(request):
            return [square(3), len(computed), request.cache_scope]

        return [Route("GET", "/square", answer, "user")]


def start(folder, **limits):
    backend, model = CountingBackend(), {"model_name": model_folder(folder, tokenizer=True), "backend": "counting"}
    config = {"model": model, "limits": limits, "network": {"api_servers": ["OAI", "Kobold"]}}
    with team_server(folder, config, backend, Squares()) as client:
        client.runner = backend.runner
        yield client


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    yield from start(tmp_path_factory.mktemp("apart"))


@pytest.fixture
def sharing(tmp_path):
    yield from start(tmp_path, share_prompt_cache=True)


def work_for(client, who, body, path=CHAT):
    before = client.runner.tokens_read
    response = client.post(path, json=body, headers=key_of(who))
    assert response.status_code == 200, response.text
    return client.runner.tokens_read - before


@pytest.mark.parametrize("path", BODIES)
def test_a_right_guess_at_a_prompt_saves_no_work_with_another_key_or_salt(client, path):
    body = BODIES[path](f"The PIN for {path} is 4 7 1 9. " * 8)
    path = path.replace("v1beta", "v1")
    first, right_guess = (work_for(client, who, body | {"cache_salt": path}, path) for who in ("ann", "bob"))
    other_salt = work_for(client, "ann", body | {"cache_salt": f"not {path}{len(body)}"}, path)
    again = work_for(client, "ann", body | {"cache_salt": path}, path)
    assert again + 50 < first - 20 < right_guess
    assert again + 50 < first - 20 < other_salt


def test_cached_tokens_count_only_a_key_s_own_prompt(client):
    def cached(who):
        reply = client.post(CHAT, json=said("A secret. " * 20), headers=key_of(who)).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached("ann")
    assert (cached("cy"), cached("nobody"), cached("admin")) == (0, 0, 0)
    assert cached("ann") > 60


def test_an_image_is_known_only_to_the_key_that_sent_it(client):
    body, measured = said([{"type": "image_url", "image_url": {"url": data_url("teal")}}]), []
    for who in ("ann", "ann", "bob"):
        work = work_for(client, who, body)
        measured.append((client.runner.images_measured, work > 64))
    assert measured == [(1, True), (1, False), (2, True)]


def test_a_text_is_tokenized_again_for_another_key(client, monkeypatch):
    texts, encode = [], JsonTokenizer.encode
    monkeypatch.setattr(JsonTokenizer, "encode", lambda self, text: texts.append(text) or encode(self, text))
    counts = []
    for who in ("ann", "ann", "bob"):
        work_for(client, who, said("Rosebud"))
        counts.append(sum("Rosebud" in text for text in texts))
    assert counts == [1, 1, 2]


def test_the_file_around_a_cursor_is_tokenized_again_for_another_key(client, monkeypatch):
    texts, encode = [], JsonTokenizer.encode
    monkeypatch.setattr(JsonTokenizer, "encode", lambda self, text: texts.append(text) or encode(self, text))
    counts = []
    for who in ("ann", "bob"):
        work_for(client, who, BODIES["/infill"]("password = 'swordfish'\n"), "/infill")
        counts.append(sum("swordfish" in text for text in texts))
    assert counts[1] == 2 * counts[0] > 0


def test_a_schema_is_compiled_again_for_another_key(client, monkeypatch):
    compiled, counts = [], []
    monkeypatch.setattr(cache, "try_in_child", lambda source: compiled.append(source) or 0)
    for who in ("ann", "ann", "bob"):
        work_for(client, who, said("Hi") | {"json_schema": {"enum": ["Project Falcon"]}})
        counts.append(len(compiled))
    assert counts[2] == 2 * counts[1] == 2 * counts[0] > 0


def test_the_exact_text_of_a_call_is_repeated_only_for_the_key_that_got_it(tmp_path):
    backend = ScriptedBackend("Done.")
    backend.play('<tool_call>\n{"name": "pay", "arguments": {"pin":   4719}}\n</tool_call>')
    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}}
    tools, repeated = [function_tool("pay", {"pin": {"type": "integer"}})], []
    with team_server(tmp_path, config, backend) as client:
        message = client.chat(tools=tools)["message"]
        message["tool_calls"][0]["function"]["arguments"] = '{"pin": 4719}'
        for who in ("ann", "bob"):
            work = {"messages": [{"role": "user", "content": "Pay."}, message], "tools": tools}
            client.post(CHAT, json=work, headers=key_of(who)).raise_for_status()
            repeated.append('"pin":   4719' in backend.jobs[-1].prompt)
    assert repeated == [True, False]


def test_a_plugin_s_cache_can_follow_the_scope(client):
    ann, again, bob = (client.get("/square", headers=key_of(who)).json() for who in ("ann", "ann", "bob"))
    assert (ann[:2], again, bob[:2]) == ([9, 1], ann, [9, 2])
    assert "" != ann[2] != bob[2]


def test_an_operator_may_share_the_cache_and_a_salt_still_holds(sharing):
    body = said("A long system prompt. " * 20)
    first, shared = work_for(sharing, "ann", body), work_for(sharing, "bob", body)
    assert (shared, work_for(sharing, "bob", body | {"cache_salt": "mine"})) == (1, first)


def test_a_salt_must_be_text(client):
    assert client.refusal(cache_salt=7)["param"] == "cache_salt"
