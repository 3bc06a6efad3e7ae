import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from tabby_core.api import EngineError, Sampling
from tabby_core.testing import serve
from tests.plugins.ollama.engines import Versatile
from tests.support.models import model_folder
from tests.support.sdks import spoiled
from tests.support.waiting import wait_until

STALLING = ["Once upon", 600.0, " a time"]
NO_RESULTS = {"results": []}


@pytest.fixture(scope="module")
def kobold(tmp_path_factory):
    root, backend = tmp_path_factory.mktemp("kobold"), Versatile("Done.")
    (root / "api_tokens.yml").write_text("api_key: [key-of-ann, key-of-bob]\nadmin_key: key-of-admin\n")
    model = {"model_name": model_folder(root, tokenizer=True, context_length=64), "backend": "scripted"}
    config = {"model": model, "network": {"disable_auth": False, "api_servers": ["OAI", "Kobold"]}}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(root))
        server = stack.enter_context(serve(config, [backend], only=["kobold", "ollama"]))
        ann, bob = (
            stack.enter_context(httpx.Client(base_url=f"{server.url}/api", headers={"x-api-key": key}, timeout=60))
            for key in ("key-of-ann", "key-of-bob")
        )
        yield SimpleNamespace(backend=backend, ann=ann, bob=bob, url=server.url)


def check(client, genkey):
    return client.post("/extra/generate/check", json={"genkey": genkey}).json()


def results(text, **ending):
    return {"results": [{"text": text} | ending]}


def test_it_is_off_unless_the_config_names_it(tmp_path):
    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}}
    with serve(config, [Versatile()], only=["kobold"]) as server:
        assert httpx.get(f"{server.url}/api/v1/model").status_code == 404


def test_what_a_front_end_reads_when_it_connects(kobold):
    for version in ("v1", "latest"):
        for path, reply in {
            f"{version}/model": {"result": "tabbyAPI/model"},
            f"{version}/config/max_length": {"value": 64},
            f"{version}/config/max_context_length": {"value": 64},
            f"{version}/info/version": {"result": "1.2.5"},
            f"{version}/config/soft_prompts_list": {"values": []},
            f"{version}/config/soft_prompt": {"value": ""},
            "extra/true_max_context_length": {"value": 64},
            "extra/version": {"result": "KoboldCpp", "version": "1.74"},
        }.items():
            assert kobold.ann.get(path).json() == reply
            assert httpx.get(f"{kobold.url}/api/{path}").status_code == 401
        assert kobold.ann.put(f"{version}/config/soft_prompt", json={"value": "a"}).json() == {}


def test_the_prompt_is_the_memory_and_the_text_with_its_markers(kobold):
    counted = kobold.ann.post("/extra/tokencount", json={"prompt": "A story.<|im_end|>"}).json()
    assert (counted["value"], counted["ids"][-1]) == (len(counted["ids"]), 2)
    kobold.backend.play("It rained.\nYou: Hi")
    body = {"memory": "A story.", "prompt": "<|im_end|>", "max_length": 20, "stop_sequence": ["\nYou:"]}
    assert kobold.ann.post("/latest/generate", json=body).json() == results("It rained.", finish_reason="stop")
    assert (kobold.backend.jobs[-1].prompt, kobold.backend.jobs[-1].max_tokens) == (counted["ids"], 20)


@pytest.mark.parametrize(
    ("body", "sampling"),
    [
        ({"rep_pen": 1.5, "rep_pen_range": 320}, Sampling(repetition_penalty=1.5, penalty_range=320)),
        ({"rep_pen": 1.5, "rep_pen_range": 0}, Sampling(repetition_penalty=1.5)),
        ({"use_default_badwordsids": True, "sampler_seed": 5}, Sampling(ban_eos_token=True, seed=5)),
        ({"temperature": 0.5, "dynatemp_range": 0.25}, Sampling(temperature=0.5, min_temp=0.25, max_temp=0.75)),
        ({"dynatemp_range": 2}, Sampling(min_temp=0, max_temp=3)),
        ({"mirostat": 2, "mirostat_tau": 5}, Sampling(mirostat_mode=2, mirostat_tau=5)),
        ({"banned_tokens": ["shiver", 7]}, Sampling(banned_tokens=(7,), banned_strings=("shiver",))),
        ({"sampler_seed": -1, "mirostat": 0, "dynatemp_range": 0, "grammar": "", "sampler_order": [6, 0]}, Sampling()),
    ],
)
def test_kobold_s_samplers_reach_the_engine(kobold, body, sampling):
    kobold.ann.post("/v1/generate", json={"prompt": "Hi"} | body).raise_for_status()
    assert kobold.backend.jobs[-1].sampling == sampling


def test_a_stream_has_named_events_and_no_end_marker(kobold):
    kobold.backend.play(["Once", 0.0, " upon\n\na time"])
    frames = kobold.ann.post("/extra/generate/stream", json={"prompt": "Hi"}).text.removesuffix("\n\n").split("\n\n")
    tokens = [json.loads(frame.removeprefix("event: message\ndata: "))["token"] for frame in frames]
    assert "".join(tokens) == "Once upon\n\na time"


def test_only_its_owner_can_check_and_abort_a_generation(kobold):
    kobold.backend.play(STALLING)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(kobold.ann.post, "/v1/generate", json={"prompt": "Hi", "genkey": "K1"})
        wait_until(lambda: check(kobold.ann, "K1") == results("Once upon"))
        assert check(kobold.bob, "K1") == check(kobold.ann, "K2") == NO_RESULTS
        assert kobold.bob.post("/extra/abort", json={"genkey": "K1"}).json() == {"success": True}
        assert kobold.ann.post("/extra/abort").json() == {"success": True}
        assert kobold.ann.get("/extra/generate/check?genkey=K1").json() == results("Once upon")
        kobold.ann.post("/extra/abort", json={"genkey": "K1"})
        assert waiting.result().json() == results("Once upon", finish_reason="abort")
    wait_until(lambda: not kobold.backend.running and check(kobold.ann, "K1") == NO_RESULTS)


def test_an_abort_without_a_genkey_ends_a_stream_without_one(kobold):
    kobold.backend.play(STALLING)
    with kobold.ann.stream("POST", "/extra/generate/stream", json={"prompt": "Hi"}) as response:
        wait_until(lambda: check(kobold.ann, None) == results("Once upon"))
        kobold.ann.post("/extra/abort")
        assert b"detail" not in response.read()


def test_nothing_is_kept_of_a_request_that_ended(kobold):
    kobold.backend.play(STALLING, ["Half", EngineError("out of memory")])
    with kobold.ann.stream("POST", "/extra/generate/stream", json={"prompt": "Hi", "genkey": "left"}):
        wait_until(lambda: check(kobold.ann, "left") == results("Once upon"))
    failed = kobold.ann.post("/v1/generate", json={"prompt": "Hi", "genkey": "failed"})
    assert (failed.status_code, failed.json()) == (500, {"detail": {"msg": "out of memory", "type": "engine_error"}})
    refused = kobold.ann.post("/v1/generate", json={"prompt": "Hi " * 99, "genkey": "refused"})
    assert refused.json()["detail"]["type"] == "context_length_exceeded"
    wait_until(lambda: all(check(kobold.ann, genkey) == NO_RESULTS for genkey in ("left", "failed", "refused")))
    wait_until(lambda: not kobold.backend.running)


def test_a_mistake_anywhere_is_served_or_refused_with_a_400(kobold):
    body = {"prompt": "Hi", "genkey": "a", "banned_tokens": ["a"], "banned_strings": ["b"], "dynatemp_range": 1}
    for changed in spoiled(body | {"temperature": 1, "sampler_seed": 1, "mirostat": 1, "images": []}):
        assert kobold.ann.post("/v1/generate", json=changed).status_code in (200, 400), changed
    for field, value in (("genkey", "k" * 257), ("images", ["AA=="])):
        assert field in kobold.ann.post("/v1/generate", json=body | {field: value}).json()["detail"]["msg"]


def test_a_reply_that_was_cut_off_says_so(kobold):
    body = {"prompt": "Once", "max_length": 1}
    kobold.backend.play("It rained.", "It rained.")
    assert kobold.ann.post("/v1/generate", json=body).json() == results("It r", finish_reason="length")
    last = kobold.ann.post("/extra/generate/stream", json=body).text.rstrip().rpartition("data: ")[2]
    assert json.loads(last) == {"token": "", "finish_reason": "length"}
