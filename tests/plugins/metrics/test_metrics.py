import re
import subprocess
import sys
import time

import httpx
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families as parse_text

from tabby_core.api import Done, EngineError, FinishedRequest, Usage
from tabby_core.testing import ScriptedBackend, serve
from tabby_plugins.metrics.exposition import MetricsCollector
from tabby_plugins.metrics.totals import RequestTotals
from tests.support.files import ROOT
from tests.support.models import model_folder
from tests.support.team import KEYS, key_of

NAME = 'a "quoted" \\ name'
CALL = '<tool_call>\n{"name": "look", "arguments": {"far": true}}\n</tool_call>'
BROKEN = '<tool_call>\n{"name": "look", "arguments": {"far": true, ]]]\n</tool_call>'
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function", "function": {"name": "look"}}]}


@pytest.fixture
def backend():
    return ScriptedBackend(max_batch_size=1)


@pytest.fixture
def client(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "api_tokens.yml").write_text(KEYS)
    model = {"model_name": model_folder(tmp_path), "alias": NAME, "backend": "scripted"}
    with (
        serve({"network": {"disable_auth": False}, "model": model}, [backend], only=["metrics", "hermes"]) as server,
        httpx.Client(base_url=server.url, headers={"authorization": "Bearer key-of-nobody"}, timeout=60) as client,
    ):
        yield client


def samples_in(text, parse=parse_text):
    """Return each sample's value. The key is its name and its labels' values, sorted by label, without the model."""
    return {
        (sample.name, *(value for label, value in sorted(sample.labels.items()) if label != "model")): sample.value
        for family in parse(text)
        for sample in family.samples
        if sample.labels.get("model") == NAME
    }


def scrape(client):
    return samples_in(client.get("/metrics").raise_for_status().text)


def test_a_loaded_model_starts_at_zero_in_both_formats_and_needs_a_key(client):
    samples = scrape(client)
    assert (samples["tabby_requests_total", "stop"], samples["tabby_model_loaded", "scripted", "hermes"]) == (0, 1)
    response = client.get("/metrics", headers={"accept": "application/openmetrics-text; version=1.0.0"})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    assert samples_in(response.text, parse_openmetrics) == samples
    assert client.get("/metrics", headers={"authorization": ""}).status_code == 401


def test_the_totals_are_those_that_clients_were_told(client, backend):
    backend.play("<think>Let me see.</think>" + CALL + CALL, BROKEN, ["Hi", Done("length", 7)], [EngineError("down")])
    answers = [client.post("/v1/chat/completions", json=CHAT).json() for _ in range(3)]
    usages, samples = [answer["usage"] for answer in answers], scrape(client)
    for name in ("prompt_tokens", "completion_tokens"):
        assert samples[(f"tabby_{name}_total",)] == sum(usage[name] for usage in usages)
    assert samples[("tabby_reasoning_tokens_total",)] == usages[0]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert samples[("tabby_cached_tokens_total",)] == 7
    assert [samples["tabby_tool_calls_total", "hermes", result] for result in ("parsed", "malformed")] == [2, 1]

    assert client.post("/v1/chat/completions", json=CHAT).status_code == 500
    samples = scrape(client)
    assert [samples["tabby_requests_total", outcome] for outcome in ("tool_calls", "length", "error")] == [2, 1, 1]
    assert (samples[("tabby_request_seconds_count",)], samples[("tabby_first_token_seconds_count",)]) == (4, 3)


def test_the_queue_shows_while_it_lasts_and_clients_that_leave_are_counted(client, backend):
    backend.script = ["Once", 600]
    with client.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True, "n": 3}):
        samples = scrape(client)
    assert (samples[("tabby_requests_running",)], samples[("tabby_requests_waiting",)]) == (1, 2)
    deadline = time.monotonic() + 30
    while (samples := scrape(client))[("tabby_requests_running",)]:
        assert time.monotonic() < deadline
    assert samples["tabby_requests_total", "cancelled"] == 3


def test_a_bucket_holds_all_up_to_its_bound_even_of_a_model_that_is_gone():
    request_totals = RequestTotals()
    fields = {"model": NAME, "tool_format": None, "outcome": "stop", "usage": Usage(), "calls": 0, "malformed_calls": 0}
    for seconds in (0.5, 0.75, 9000):
        request_totals.add(FinishedRequest(**fields, seconds=seconds, seconds_to_first_token=None))
    samples = samples_in(MetricsCollector(request_totals, []).response("").body.decode())
    assert [samples["tabby_request_seconds_bucket", bound] for bound in ("0.25", "0.5", "500.0", "+Inf")] == [
        0,
        1,
        2,
        3,
    ]
    assert samples[("tabby_request_seconds_sum",)] == 9001.25


def test_waits_tries_and_masked_calls_have_series_of_their_own():
    request_totals = RequestTotals()
    fields = {"model": NAME, "tool_format": None, "outcome": "stop", "usage": Usage(), "calls": 2, "malformed_calls": 0}
    times = {"seconds": 9, "seconds_to_first_token": 7, "seconds_waiting": 5, "seconds_loading": 30}
    request_totals.add(FinishedRequest(**fields, **times, tries=2, masked_calls=2))
    request_totals.add(FinishedRequest(**fields, seconds=1, seconds_to_first_token=1))
    samples = samples_in(MetricsCollector(request_totals, []).response("").body.decode())
    assert [samples[(f"tabby_{name}_seconds_sum",)] for name in ("loading", "waiting", "reading")] == [30, 5, 3]
    assert (samples[("tabby_further_tries_total",)], samples[("tabby_masked_calls_total",)]) == (1, 2)


def test_a_named_key_has_totals_of_its_own(client, backend):
    backend.script = "Hello there."
    usage = client.post("/v1/chat/completions", json=CHAT, headers=key_of("ann")).json()["usage"]
    client.post("/v1/chat/completions", json=CHAT, headers=key_of("admin"))
    assert {key: value for key, value in scrape(client).items() if key[0].startswith("tabby_key_")} == {
        ("tabby_key_requests_total", "ann"): 1,
        ("tabby_key_prompt_tokens_total", "ann"): usage["prompt_tokens"],
        ("tabby_key_completion_tokens_total", "ann"): usage["completion_tokens"],
    }


def test_a_named_user_key_sees_nothing_that_other_keys_change(client):
    def seen_by(who):
        return client.get("/metrics", headers=key_of(who)).text

    client.post("/v1/chat/completions", json=CHAT, headers=key_of("bob"))
    before = seen_by("bob")
    client.post("/v1/chat/completions", json=CHAT, headers=key_of("ann"))
    assert seen_by("bob") == before
    assert samples_in(before)["tabby_key_requests_total", "bob"] == 1
    assert samples_in(seen_by("admin"))["tabby_key_requests_total", "ann"] == 1


def test_embeddings_are_counted_apart_from_generations():
    request_totals = RequestTotals()
    fields = {"model": NAME, "tool_format": None, "outcome": "stop", "calls": 0, "malformed_calls": 0, "seconds": 2}
    for task in ("embed", "embed", "rank"):
        request_totals.add(FinishedRequest(**fields, usage=Usage(5), seconds_to_first_token=None, task=task))
    samples = samples_in(MetricsCollector(request_totals, []).response("").body.decode())
    assert [samples["tabby_embedding_requests_total", "stop", task] for task in ("embed", "rank")] == [2, 1]
    assert (samples["tabby_embedding_tokens_total", "embed"], samples["tabby_embedding_seconds_sum", "rank"]) == (10, 2)
    assert all(name.startswith("tabby_embedding_") for name, *_ in samples)


def test_the_docs_list_every_metric(client):
    documented = re.findall(r"`(tabby_\w+)`", (ROOT / "docs" / "operations.md").read_text().partition("| Metric |")[2])
    assert set(documented) == set(re.findall(r"# TYPE (tabby_\w+)", client.get("/metrics").text))


def test_without_the_extra_it_gives_the_command_and_the_server_goes_on(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert client.post("/v1/chat/completions", json=CHAT).status_code == 200
    response = client.get("/metrics")
    assert response.status_code == 501
    assert "pip install 'tabby-core[metrics]'" in response.json()["error"]["message"]


def test_loading_the_plugin_does_not_import_the_library():
    code = "import sys, tabby_plugins.metrics; sys.exit('prometheus_client' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
