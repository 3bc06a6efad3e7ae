"""`--set`, and the other flags that stand for config keys."""

import json
from pathlib import Path

import pytest
from msgspec import Struct

from tabby_core.api import SetupError, hookimpl
from tabby_core.cli.options import model_flags, read_config
from tabby_core.config.schema import ConfigSchema
from tabby_core.models.plan import plan_model
from tabby_core.plugins.loading import Plugins
from tests.support.inspection import installed_plugins
from tests.support.models import model_folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return model_folder(tmp_path)


def config_with(*assignments, file="", **flags):
    Path("config.yml").write_text(file)
    return read_config(installed_plugins(), None, assignments, model=model_flags("model", flags))


def plan_with(*assignments, **options):
    config = config_with(*assignments, **options)
    return plan_model(config.models()[0], config)


@pytest.mark.parametrize(
    ("assignment", "key", "value"),
    [
        ("max_seq_len=4096", "max_seq_len", 4096),
        (" Model.Max-Seq-Len = 4096 ", "max_seq_len", 4096),
        ("max_seq_len=-1", "max_seq_len", None),
        ("max_seq_len=None", "max_seq_len", None),
        ("remote_api_key=0123", "remote_api_key", "0123"),
        ("remote_api_key=a=b==", "remote_api_key", "a=b=="),
        ("remote_engine=vLLM", "remote_engine", "vllm"),
        ("speculation=Off", "speculation", False),
        ("tool_format=none", "tool_format", "none"),
        ("reasoning_start_token=[THINK]", "reasoning_start_token", "[THINK]"),
        ("reasoning_budget_message=Time: up # now", "reasoning_budget_message", "Time: up # now"),
        ("alias=a, b", "alias", ("a", "b")),
        ("alias=['a,b', c]", "alias", ("a,b", "c")),
        ("template_vars_default={a: 1}", "template_vars_default", {"a": 1}),
        ("template_vars_default.Deep.er=False", "template_vars_default", {"Deep": {"er": False}}),
        ("template_vars_default.a='12'", "template_vars_default", {"a": "12"}),
        ("template_vars_default.a=3 # of: them", "template_vars_default", {"a": "3 # of: them"}),
        ("template_vars_default.a=#1", "template_vars_default", {"a": "#1"}),
        ("template_vars_default.a=2026-01-02", "template_vars_default", {"a": "2026-01-02"}),
        ("template_vars_default.a=", "template_vars_default", {"a": None}),
        ("sampler_overrides.temperature.override=0", "sampler_overrides", {"temperature": {"override": 0}}),
        ("sampling.top_p.override=0.5", "sampler_overrides", {"top_p": {"override": 0.5}}),
        ("sampling.override_preset=safe_defaults", "override_preset", "safe_defaults"),
    ],
)
def test_a_value_is_read_as_its_key_s_type(assignment, key, value):
    plan = plan_with("remote_url=http://127.0.0.1:1/v1", assignment)
    assert getattr(plan.settings if hasattr(plan.settings, key) else plan.backend_settings, key) == value


def test_keys_outside_a_model_are_set_too():
    config = config_with(
        *("network.port=7", "network.allowed_origins=http://a,http://b", "limits.max_tools=3", "data_dir=here"),
        *("model_dir=there", "inline_model_loading=yes"),
        file="data_dir: elsewhere\nnetwork: {port: 8, host: localhost}",
    )
    assert (config.network.port, config.network.host, config.limits.max_tools) == (7, "localhost", 3)
    assert config.network.allowed_origins == ("http://a", "http://b")
    assert (config.data_dir, config.model_dir) == (Path("here"), Path("there"))
    assert config.loading.inline_model_loading


def test_every_known_key_is_accepted_and_a_blank_value_is_its_default():
    schema = ConfigSchema(installed_plugins())
    names = [f"{section}.{key}" for section, keys in schema.by_section.items() for key in keys if key != "model_name"]
    file = "network: {port: 8}\nmodel: {tool_format: kimi, harmony: true}"
    assert config_with(*(f"{name}=" for name in names), file=file).network.port == 5000
    plan = plan_with(*(f"{name}=" for name in names), file=file)
    assert plan.settings.tool_format == "auto"


def test_a_dotted_key_merges_with_the_files_and_a_whole_value_replaces_them(folder):
    file = "model:\n  sampler_overrides: {temperature: {override: 1, force: true}, top_k: 5}"
    (folder / "tabby_config.yml").write_text("template_vars_default: {a: 1, b: 2}")
    assignments = (
        "sampler_overrides.temperature.override=0",
        "sampler_overrides.min_p=0.1",
        "template_vars_default.b=3",
    )
    settings = plan_with(*assignments, file=file).settings
    assert settings.sampler_overrides == {"temperature": {"override": 0, "force": True}, "top_k": 5, "min_p": 0.1}
    assert settings.template_vars_default == {"a": 1, "b": 3}
    settings = plan_with("template_vars_default={c: 1}", "template_vars_default.d=2").settings
    assert settings.template_vars_default == {"c": 1, "d": 2}


def test_dots_lead_into_a_plugin_s_section():
    class Window(Struct):
        width: int = 1
        title: str = ""

    class Section(Struct):
        window: Window | None = None

    class Plugin:
        @hookimpl
        def tabby_config_sections(self):
            return {"acme": Section}

    plugins = Plugins([], [Plugin()])
    Path("config.yml").write_text("acme: {window: {width: 2}}")
    assert read_config(plugins, None, ["acme.window.title=007"]).section(Section).window == Window(2, "007")
    with pytest.raises(SetupError, match="window has no key 'widht'; did you mean 'width'"):
        read_config(plugins, None, ["acme.window.widht=3"])


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("max_seq_len", "write KEY=VALUE"),
        ("=3", "write KEY=VALUE"),
        ("max_seq_length=1", "did you mean 'max_seq_len'"),
        ("port=1", "did you mean 'network.port'"),
        ("network.prot=1", "did you mean 'network.port'"),
        ("netwrk.port=1", "did you mean 'network.port'"),
        ("network.max_seq_len=1", "did you mean 'max_seq_len'"),
        ("temperature=0", "did you mean 'sampler_overrides.temperature'"),
        ("network=1", "network is a section"),
        ("models=[a]", "in config.yml"),
        ("model_name=", "the name is blank"),
        ("max_seq_len=many", "max_seq_len cannot be 'many'; it takes a whole number from 1"),
        ("network.port=70000", "up to 65535"),
        ("remote_engine=vlm", "did you mean 'vllm'"),
        ("speculation=flase", "did you mean 'false'"),
        ("tool_format=hermez", "did you mean 'hermes'"),
        ("max_seq_len.x=1", "max_seq_len has no keys below it"),
        ("alias=[a", "not a valid list"),
        ("sampler_overrides.temprature=0", "did you mean 'temperature'"),
        ("sampler_overrides.temperature.overide=0", "takes override, force and additive"),
        ("sampler_overrides.temperature=hot", "temperature cannot be 'hot'"),
    ],
)
def test_a_mistake_names_the_flag_and_what_was_likely_meant(assignment, words):
    with pytest.raises(SetupError, match=r"^--set") as raised:
        plan_with(assignment)
    assert words in str(raised.value)


def test_an_error_shows_no_secret():
    with pytest.raises(SetupError, match="did you mean 'remote_api_key'") as raised:
        config_with("remote_apikey=hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_remote_url_chooses_its_backend_whatever_the_file_says():
    file, url = "model: {backend: transformers}", "http://127.0.0.1:1/v1"
    assert plan_with(f"remote_url={url}", file=file).backend.name == "remote"
    assert plan_with(file=file, remote_url=url).backend.name == "remote"
    assert plan_with(remote_url=url, backend="llamacpp").backend.name == "llamacpp"


def test_the_commonest_keys_have_flags_which_win_over_set():
    settings = plan_with("max_seq_len=1", backend="llamacpp", context_length="512", gpu_layers="0").backend_settings
    assert (settings.max_seq_len, settings.gpu_layers) == (512, 0)
    with pytest.raises(SetupError, match=r"^--context-length: max_seq_len cannot be 'big'"):
        plan_with(context_length="big")


def test_inspect_and_verify_take_it(invoke):
    assert json.loads(invoke("inspect", "model", "--json", "--set", "backend=remote").stdout)["backend"] == "remote"
    assert "--set tool_format: unknown" in str(invoke("verify", "model", "--set", "tool_format=x").exception)
