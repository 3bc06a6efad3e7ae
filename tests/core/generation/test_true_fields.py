"""A field that would change the answer works, or is refused."""

import pytest

from tests.support.client import function_tool, served
from tests.support.models import THINKING, model_folder
from tests.support.replay_engine import Script, replay_process
from tests.support.team import CountingBackend

WITH_DOCUMENTS = "{% for document in documents or [] %}{{ document.text }}\n{% endfor %}" + THINKING


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    loop = {"model_name": model_folder(folder, "loop", tokenizer=True), "backend": "counting"}
    overrides = {"mirostat_mode": 2, "tfs": {"override": 1, "force": True}}
    with replay_process(Script(text="Hello.")) as engine:
        models = [
            loop,
            loop | {"alias": "preset", "sampler_overrides": overrides},
            {"model_name": model_folder(folder, "reader", WITH_DOCUMENTS, tokenizer=True), "backend": "counting"},
            {"model_name": model_folder(folder, "remote"), "remote_url": engine.url},
        ]
        with served({"models": models, "network": {"api_servers": ["OAI", "Kobold"]}}, CountingBackend()) as client:
            yield client


def text_of(client, **fields):
    return client.chat(max_tokens=6, temperature=0, **fields)["message"]["content"]


@pytest.mark.parametrize("field", ["banned_strings", "bad_words"])
def test_a_banned_string_is_not_written(client, field):
    phrase = text_of(client)[:3]
    assert phrase not in text_of(client, **{field: [phrase]}) != ""


def test_kobold_s_banned_phrases_are_not_written(client):
    def generate(**fields):
        body = {"prompt": "Hi", "max_length": 6, "temperature": 0} | fields
        return client.post("/api/v1/generate", json=body).json()["results"][0]["text"]

    phrase = generate()[:2]
    assert phrase not in generate(banned_tokens=[phrase]) != ""


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("loop", "mirostat_mode", 2),
        ("loop", "dry_multiplier", 0.8),
        ("remote", "token_healing", True),
        ("remote", "banned_strings", ["Paris"]),
        ("remote", "min_tokens", 5),
        ("remote", "allowed_tokens", [5]),
        ("remote", "mirostat_mode", 2),
        ("loop", "cfg_scale", 1.5),
        ("loop", "top_n_sigma", 1),
        ("loop", "use_beam_search", True),
        ("loop", "include_stop_str_in_output", True),
        ("loop", "chat_template", "{{ messages }}"),
        ("loop", "mirostat", 2),
        ("loop", "web_search_options", {}),
        ("loop", "documents", [{"text": "A fact."}]),
        ("loop", "banned_strings", ["a" * 200] * 501),
    ],
)
def test_a_field_that_cannot_be_applied_is_a_400_that_names_it(client, model, field, value):
    assert client.refusal(model=model, max_tokens=1, dry_base=1.75, **{field: value})["param"] == field


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("loop", {"mirostat_mode": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "tfs": 1, "top_a": 0}),
        ("loop", {"cfg_scale": 1, "top_n_sigma": -1, "nsigma": 0, "lora": [], "mirostat": False, "documents": []}),
        ("loop", {"temperature": 0, "top_a": 0.5}),
        ("remote", {"temperature": 0.7, "temperature_last": True}),
        ("preset", {"tfs": 0.9}),
    ],
)
def test_a_field_that_is_off_or_changes_nothing_or_is_the_operator_s_is_no_400(client, model, fields):
    assert client.ask(model=model, max_tokens=1, **fields).status_code == 200


def test_a_sampler_is_not_blamed_while_a_remote_engine_is_away(tmp_path):
    with replay_process() as engine:
        engine.kill()
        with served({"model": {"model_name": model_folder(tmp_path), "remote_url": engine.url}}) as client:
            assert client.refusal(503, typical=0.5)["code"] == "engine_error"


def test_llama_server_s_names_work(client):
    assert client.chat(n_predict=3)["usage"]["completion_tokens"] == 3
    assert text_of(client, repeat_penalty=9) == text_of(client, repetition_penalty=9) != text_of(client)
    assert text_of(client, repeat_penalty=9, repeat_last_n=0) == text_of(client)


@pytest.mark.parametrize(
    ("path", "body", "count"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}, "prompt_tokens"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, "input_tokens"),
    ],
)
def test_documents_reach_a_template_that_prints_them(client, path, body, count):
    def prompt_tokens(**fields):
        return client.post(path, json=body | {"model": "reader"} | fields).json()["usage"][count]

    assert prompt_tokens(documents=[{"text": "word " * 50}]) > prompt_tokens() + 50


def test_token_healing_is_refused_where_a_grammar_would_rule_it_out(client):
    assert client.ask(max_tokens=1, token_healing=True).status_code == 200
    assert client.refusal(token_healing=True, tools=[function_tool("look", {})])["param"] == "token_healing"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 6}),
    ],
)
def test_the_other_protocols_apply_or_refuse_the_same_samplers(client, path, body):
    phrase, body = text_of(client)[:3], body | {"temperature": 0}
    assert phrase in client.post(path, json=body).text
    assert phrase not in client.post(path, json=body | {"banned_strings": [phrase]}).raise_for_status().text
    assert [client.post(path, json=body | {name: 2}).status_code for name in ("mirostat_mode", "cfg_scale")] == [
        400
    ] * 2


def test_an_ollama_option_that_the_engine_lacks_is_refused(client):
    def status(**options):
        body = {"model": "loop", "prompt": "Hi", "options": {"num_predict": 1} | options}
        return client.post("/api/generate", json=body).status_code

    assert [status(mirostat=2), status(tfs_z=0.5), status(mirostat=0, tfs_z=2)] == [400, 400, 200]
