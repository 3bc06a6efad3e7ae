"""Tests that a TabbyAPI user's config.yml works without changes."""

import re
import signal
from pathlib import Path

import httpx
import pytest

from tabby_core.api import SetupError
from tabby_core.config import tabbyapi
from tabby_core.config.layers import Configuration
from tabby_core.models.plan import plan_model
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import serve
from tests.plugins.admin.support import ADMIN, events_of, warnings_in
from tests.support.process import TABBY_CORE, free_port, healthy_process

CONFIG = (Path(__file__).parent / "tabbyapi_config.yml").read_text()


@pytest.fixture(scope="module")
def plugins():
    return Plugins()


@pytest.fixture
def read(home, plugins):
    def read(text, **saved_as):
        (home / "config.yml").write_text(text.replace("backend:\n", "backend: exllamav3\n"), **saved_as)
        config = Configuration(plugins)
        plan = plan_model(config.models()[0], config)
        return config.network, config.loading, plan.settings, plan.backend_settings

    return read


def test_no_key_is_unknown_even_with_its_blank_filled_in(read, caplog):
    read(CONFIG)
    assert warnings_in(caplog) == []
    # 1 is not a valid value for every key, but values are checked only after the keys are.
    with pytest.raises(SetupError):
        read(re.sub(r"(?m)^(  (?!top_k)\w+:)$", r"\1 1", CONFIG))
    assert "reasoning_suppress_header" in caplog.text
    assert "unknown" not in caplog.text


def test_the_same_config_saved_by_hand_means_the_same(read):
    typed = CONFIG.replace(": false", ": off").replace(": true", ": Yes").replace("native\n", "Native\n")
    typed = re.sub(r"(?m): (-?[\d.]+)$", r': "\1"', typed.replace("override: 50", "override: 50 "))
    assert read(typed + "limits:\n", encoding="utf-8-sig", newline="\r\n") == read(CONFIG)


IGNORED = [(section, key) for section, keys in tabbyapi._KEYS.items() for key in keys if key != "use_as_default"]


@pytest.mark.parametrize(("section", "key"), IGNORED)
def test_a_key_without_effect_gives_one_warning_with_its_name_and_line(read, caplog, section, key):
    value = "false" if tabbyapi._KEYS[section][key][0] is True else "[1]" if key == "layer_map" else "Yes"
    model = "" if section == "model" else "model:\n"
    read(f"{section}:\n  {key}: {value}\n{model}  model_name: Alpha\n")
    (warning,) = warnings_in(caplog)
    assert warning.startswith(f"config.yml, line 2: {key} has no effect, because ")


@pytest.mark.parametrize(
    ("keys", "notice"),
    [
        ({"reasoning": False}, "reasoning is false, but the model reasons between <think> and </think>"),
        ({"reasoning_start_token": "<a>", "reasoning_end_token": "</a>"}, "reasoning_start_token or"),
        ({"tool_format": "none"}, "tool_format is none, but the model writes its calls as hermes"),
        ({"vision": False}, "vision is false, but the model can read images"),
        ({"reasoning": True, "reasoning_start_token": "<think>", "tool_format": "hermes"}, None),
        ({"model_name": "Beta", "reasoning": False}, None),
    ],
)
def test_a_key_that_hides_what_would_be_detected_gets_a_line_in_the_log(start, backend, caplog, keys, notice):
    caplog.set_level("INFO")
    backend.has_vision = lambda _source, _settings: True
    start(**keys)
    lines = [line for line in caplog.messages if "Remove the key" in line]
    assert [notice in line for line in lines] == [True] if notice else lines == []


def test_a_key_of_another_backend_gives_a_warning_unless_it_has_its_default(home, backend, caplog):
    model = {"model_name": "Alpha", "backend": "scripted", "cache_mode": "Q4", "gpu_split": [], "rope_scale": "1"}
    with serve({"model": model}, [backend]):
        (warning,) = warnings_in(caplog)
    assert warning.endswith("cache_mode has no effect on Alpha, because the scripted backend lacks it")


def test_a_tabbyapi_folder_serves_real_weights_and_drains_on_sigterm(home, smollm2):
    (home / "models" / "SmolLM2").symlink_to(smollm2)
    (home / "config.yml").write_text(CONFIG.replace("Alpha", ""))
    port = free_port()
    with (
        healthy_process([*TABBY_CORE, "serve", "--port", str(port)], port, home) as server,
        httpx.Client(base_url=server.url, headers=ADMIN, timeout=120) as client,
    ):
        events = events_of(
            client.post("/v1/model/load", json={"model_name": "SmolLM2", "max_seq_len": 256, "threads": 1})
        )
        assert (events[0]["status"], events[-1]["status"]) == ("processing", "finished")
        assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == 256

        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 6, "stream": True}
        with client.stream("POST", "/v1/completions", json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            response.read()
        choices = [event["choices"][0] for event in events_of(response)]
        assert "Paris" in "".join(choice["text"] for choice in choices)
        assert choices[-1]["finish_reason"] == "length"
        assert server.process.wait(60) == 0
    log = server.log()
    assert re.search(r"SmolLM2: length in [\d.]+ s; prompt 5 tokens \(0 cached\), first token after .* 6 tokens", log)
    assert not re.search("unknown|not supported|without these keys|France|admin-key", log), log
