import pytest
from msgspec import Struct

from tabby_core.api import BackendSettings, SetupError, hookimpl
from tabby_core.config.entries import Entry, build, convert
from tabby_core.config.layers import Configuration
from tabby_core.models.plan import plan_model
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend, serve
from tests.support.inspection import installed_plugins
from tests.support.models import model_folder

CLEAN = """\
network:
  port: 5001
  disable_auth: true
model:
  model_name: model
  tool_format: glm4_5
  max_seq_len: 4096
  reasoning: false
  template_vars_default: {enable_thinking: false}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "models")

    def read(text, **flags):
        (tmp_path / "config.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        config = Configuration(
            installed_plugins(), None, {"model": {key: Entry(value, "a flag") for key, value in flags.items()}}
        )
        return config, [plan_model(entry, config) for entry in config.models()]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("true", "Yes").replace("false", "off"),
        CLEAN.replace("5001", '"5001"').replace("4096", "'4096'").replace("true", '"True"'),
        CLEAN.replace("network", "Network")
        .replace("port", "PORT")
        .replace("glm4_5", "GLM4_5")
        .replace(": model", ": Model"),
        "---\n# Mine\nlogging:\nsampling:\nmodels:\ndata_dir:\n"
        + CLEAN
        + "  backend:\n  prompt_template: ''\n  reasoning_extractor: ~\n",
    ],
    ids=["BOM and CRLF", "UTF-16", "Yes and off", "quoted", "letter case", "blanks"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, caplog, text):
    config, (plan,) = read(text + ("" if isinstance(text, str) else b""))
    assert (config.network.port, config.network.disable_auth) == (5001, True)
    settings = plan.settings
    assert (settings.tool_format.lower(), settings.reasoning, settings.template_vars_default) == (
        "glm4_5",
        False,
        {"enable_thinking": False},
    )
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "network:\n  port: 70000",
            r"config.yml, line 2: port cannot be 70000; it takes a whole number from 0 up to 65535",
        ),
        ("\n\nmodel:\n  reasoning: maybe", r"line 4: reasoning cannot be 'maybe'; it takes true or false or auto"),
        (
            "model:\n  model_name: model\n  tool_format: hermez",
            r"line 3: unknown tool format 'hermez' .* did you mean 'hermes'",
        ),
        ("models:\n  - model_name: model\n    backend: vllm", r"line 3: unknown backend 'vllm' \(known: .*remote"),
        ("model:\n  model_name: modle", r"line 2: there is no model 'modle' in models, .* did you mean 'model'"),
        (
            "model:\n  model_name: model\n  backend: transformers\n  max_seq_len: lots",
            r"line 4: max_seq_len cannot be 'lots'",
        ),
        ("models:\n  - backend: remote", r"line 2: this entry of models has no model_name"),
        ("models:\n  model_name: model", r"line 1: models takes a list"),
        ('[model.chat.local]\nmodel_id = "Qwen2-1.5B"', "is TabbyML's config.*docs/moving/tabbyml.md"),
        (b'\xef\xbb\xbf[[repositories]]\r\ngit_url = "file:///src"\r\n', "is TabbyML's config"),
        ("[server]", "is TabbyML's config"),
        ("[tool]\nname = 1", "not valid YAML"),
        ("network: 5000", r"line 1: expected keys and values"),
        ("network:\n\tport: 1", r"line 2: this is not valid YAML"),
        ("network:\n  port: 1\n  port: 2", r"line 3: .*duplicate key"),
        ("network:\n  port: 1\n  Port: 2", r"line 3: Port is given twice"),
        (b"# caf\xe9\n", r"not valid YAML in UTF-8"),
    ],
)
def test_a_mistake_names_its_line_and_what_is_allowed(read, text, message):
    with pytest.raises(SetupError, match=message):
        read(text)


def test_an_unknown_key_is_a_warning_with_the_nearest_known_one(read, caplog):
    read("model:\n  tool_fromat: hermes\nnetwrok:\n  port: 1\nport: 1\nsampling:\n  top_k: 20\n")
    assert [record.getMessage() for record in caplog.records] == [
        "config.yml, line 2: unknown key 'tool_fromat'; did you mean 'tool_format'?",
        "config.yml, line 3: unknown section 'netwrok'; did you mean 'network'?",
        "config.yml, line 5: unknown section 'port'; it belongs under 'network:'",
        "config.yml, line 7: unknown key 'top_k'; to set that sampler, write 'top_k: {override: 20}'",
    ]


def test_file_then_variables_then_the_folder_then_flags(read, tmp_path, monkeypatch):
    text = (
        "model:\n  tool_format: kimi\nmodels:\n  - model\n  - {model_name: model, alias: other, tool_format: olmo3}\n"
    )

    def formats(**flags):
        return [plan.settings.tool_format for plan in read(text, **flags)[1]]

    assert formats() == ["kimi", "olmo3"]
    monkeypatch.setenv("TABBY_MODEL_TOOL_FORMAT", "hy3")
    assert formats() == ["hy3", "hy3"]
    for layout in ("tool_format: lfm2", "model:\n  tool_format: lfm2"):
        (tmp_path / "models/model/tabby_config.yml").write_text(layout)
        assert formats() == ["lfm2", "lfm2"]
    assert formats(tool_format="gemma4") == ["gemma4", "gemma4"]
    assert formats(model_name="model") == ["lfm2"]


def test_variables_set_any_section_and_name_themselves_in_errors(read, monkeypatch):
    monkeypatch.setenv("TABBY_NETWORK_ALLOWED_ORIGINS", '["https://a.example", "https://b.example"]')
    monkeypatch.setenv("TABBY_MODEL_MODEL_NAME", "model")
    monkeypatch.setenv("TABBY_NETWORK_HOST", "")
    config, (plan,) = read("")
    assert (len(config.network.allowed_origins), config.network.host, plan.name) == (2, "127.0.0.1", "model")
    monkeypatch.setenv("TABBY_NETWORK_PORT", "high")
    with pytest.raises(SetupError, match="TABBY_NETWORK_PORT: port cannot be 'high'"):
        read("")


def test_a_model_s_folder_has_no_say_in_addresses_paths_or_safety(read, tmp_path, caplog):
    denied = {
        "remote_url": "http://127.0.0.1:1",
        "backend": "remote",
        "model_dir": "/",
        "draft_model_name": "../x",
        "escape_control_tokens": "no",
    }
    (tmp_path / "models/model/tabby_config.yml").write_text(
        "".join(f"{key}: {value}\n" for key, value in denied.items())
    )
    _, (plan,) = read("model: {model_name: model}")
    assert (plan.backend, plan.settings.model_dir, plan.settings.escape_control_tokens) == (None, "models", True)
    assert all(f"{key} is ignored" in caplog.text for key in denied)


def test_a_key_of_another_backend_names_the_backend_s_own_keys_on_that_subject(tmp_path, caplog):
    class Settings(BackendSettings):
        cache_type: str = "f16"

    backend = ScriptedBackend()
    backend.settings = Settings
    with serve(
        {"model": {"model_name": model_folder(tmp_path, "other"), "backend": "scripted", "cache_mode": "Q8"}}, [backend]
    ):
        assert "the scripted backend lacks it. Its own keys include cache_type" in caplog.text


@pytest.mark.parametrize(("value", "expected"), [(None, None), (3, (3,)), ([3, 4], (3, 4))])
def test_an_optional_list_takes_null_one_item_or_several(value, expected):
    assert convert("key", Entry(value, "a flag"), tuple[int, ...] | None) == expected


def test_a_section_that_refuses_its_own_defaults_is_named_with_the_reason():
    class Account(Struct):
        token: str = ""

        def __post_init__(self):
            if not self.token:
                raise ValueError("token must be set")

    with pytest.raises(SetupError, match=r"test_layers\.Account: token must be set"):
        build(Account, {})


@pytest.mark.parametrize("name", ["network", "logging", "limits", "embeddings", "plugins"])
def test_a_plugin_may_share_a_section_with_the_core(tmp_path, caplog, name):
    class Section(Struct):
        width: int = 1

    class Plugin:
        @hookimpl
        def tabby_config_sections(self):
            return {name: Section}

    sections = {"network": {"port": 7}, "limits": {"max_tools": 3}}
    sections.setdefault(name, {})["width"] = 2
    file = tmp_path / "config.yml"
    file.write_text(str(sections))
    config = Configuration(Plugins([], [Plugin()]), file)
    assert config.adopt(config.reread()) == []
    assert (config.section(Section).width, config.network.port, config.limits.max_tools) == (2, 7, 3)
    assert caplog.text == ""
