"""The wheel serves a real model, and the sdist and a git URL install the same files."""

import tarfile
import zipfile

import httpx
import pytest

from tests.support.files import ROOT
from tests.support.process import serve_process

pytestmark = pytest.mark.packaging

TOOL = {
    "type": "function",
    "function": {
        "name": "get_tide",
        "parameters": {"type": "object", "properties": {"port": {"enum": ["Brest"]}}, "required": ["port"]},
    },
}
QUESTION = {"messages": [{"role": "user", "content": "When is high water in Brest?"}], "temperature": 0}


def test_both_distributions_carry_the_licence_and_nothing_local(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        files = {name.partition(".dist-info/")[2]: name for name in wheel.namelist()}
        assert wheel.read(files["licenses/LICENSE"]) == (ROOT / "LICENSE").read_bytes()
        metadata = wheel.read(files["METADATA"]).decode().splitlines()
    assert {"License-Expression: MIT", "Author: the tabby-core contributors"} <= set(metadata)
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        top = {name.split("/")[1] for name in sdist.getnames()}
    assert {"LICENSE", "Dockerfile", "deploy", "docs", "tests"} <= top
    assert {name for name in top if name.startswith(".")} == {".dockerignore", ".gitignore"}


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_installs_the_files_of_the_wheel(source, dist, environment):
    environment.borrow_libraries()
    requirement = next(dist.glob("*.tar.gz")) if source == "sdist" else f"git+{ROOT.as_uri()}"
    environment.install("--no-build-isolation", requirement)
    (packages,) = environment.folder.glob("env/lib/*/site-packages")
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        assert [name for name in wheel.namelist() if not (packages / name).is_file()] == []
    assert "hermes" in environment.run(environment.tabby_core, "plugins")


def test_serves_a_real_model_from_outside_the_checkout(dist, environment, smollm2):
    environment.borrow_libraries()
    environment.install(next(dist.glob("*.whl")))
    location = environment.run(environment.python, "-c", "import tabby_core; print(tabby_core.__file__)")
    assert location.startswith(str(environment.folder))
    for kind in ("format", "backend", "reasoning", "search", "route"):
        environment.run(environment.tabby_core, "new-plugin", kind, "acme")

    config = {"model": {"model_name": smollm2, "threads": 1}}
    with (
        serve_process(config, program=[environment.tabby_core]) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        forced = {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 60}
        answer = client.post("/v1/chat/completions", json=QUESTION | forced).raise_for_status().json()
        (call,) = answer["choices"][0]["message"]["tool_calls"]
        assert call["function"]["arguments"].replace(" ", "") == '{"port":"Brest"}'
        for template in ("chatml", "lfm2"):
            bundled = {"prompt_template": template, "max_tokens": 2}
            answer = client.post("/v1/chat/completions", json=QUESTION | bundled).raise_for_status().json()
            assert answer["usage"]["completion_tokens"] > 0
        assert "<html" in client.get("/playground").raise_for_status().text
        assert "failed to load" not in server.log()
