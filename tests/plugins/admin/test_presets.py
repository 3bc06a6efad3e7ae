import json

from tabby_core.api import Sampling
from tests.plugins.admin.support import USER, job_for, refusal, warnings_in

# Every key of TabbyAPI's sample preset, each with the value that switches it off.
ALL_OFF = {
    **dict.fromkeys(("temperature", "min_temp", "max_temp", "temp_exponent", "top_p", "tfs", "typical"), 1.0),
    **dict.fromkeys(("repetition_penalty", "adaptive_target"), 1.0),
    **dict.fromkeys(("smoothing_factor", "top_a", "min_p", "skew", "xtc_probability", "dry_multiplier"), 0.0),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0.0),
    **dict.fromkeys(("min_tokens", "top_k", "repetition_decay", "dry_range", "mirostat_mode", "loop_detect_window"), 0),
    **dict.fromkeys(("xtc_threshold", "mirostat_tau", "mirostat_eta", "adaptive_decay", "dry_base"), 0.5),
    **dict.fromkeys(("stop", "banned_strings", "dry_sequence_breakers", "banned_tokens", "allowed_tokens"), ()),
    **dict.fromkeys(("token_healing", "temperature_last", "ban_eos_token", "loop_detect_error"), False),
    **dict.fromkeys(("add_bos_token", "logit_bias"), None),
    "penalty_range": -1,
    "dry_allowed_length": 2,
    "max_tokens": 150,
}
STRICT = """\
Temperature: {Override: "0.5", Force: Yes}
rep_pen: 1.1
top_k: {override: 20, force: off}
stop: {override: [" there"], additive: true}
banned_strings: {override: shivers, additive: true}
logit_bias: {override: {5: -1}, additive: true}
"""


def switch(client, **body):
    return client.post("/v1/sampling/override/switch", json=body)


def test_a_preset_with_every_key_of_tabbyapi_loads_without_a_word(start, home, backend, caplog):
    preset = {key: {"override": value, "force": False} for key, value in ALL_OFF.items()}
    (home / "sampler_overrides" / "sample.yml").write_text(json.dumps(preset))
    job = job_for(start({"sampling": {"override_preset": "sample"}}), backend)
    assert (job.sampling, job.max_tokens, warnings_in(caplog)) == (Sampling(), 150, [])


def test_safe_defaults_fills_only_what_a_request_leaves_out(start, backend):
    admin = start({"sampling": {"override_preset": "safe_defaults"}})
    assert job_for(admin, backend).sampling == Sampling(temperature=0.8, top_p=0.95, min_p=0.05)
    assert job_for(admin, backend, temperature=0, top_p=1, min_p=0).sampling == Sampling(temperature=0)


def test_a_preset_as_people_type_it_forces_adds_and_fills(admin, home, backend):
    (home / "sampler_overrides" / "Strict.yml").write_text(STRICT, encoding="utf-8-sig", newline="\r\n")
    assert switch(admin, preset="strict").status_code == 200
    request = {"temperature": 2, "top_k": 3, "banned_strings": ["ozone"], "logit_bias": {"6": 2}}
    assert job_for(admin, backend, **request).sampling == Sampling(
        temperature=0.5, top_k=3, repetition_penalty=1.1, banned_strings=("ozone", "shivers"), logit_bias={5: -1, 6: 2}
    )
    assert admin.post("/v1/completions", json={"prompt": "Hi", "stop": "!"}).json()["choices"][0]["text"] == "Hello"

    listing = admin.get("/v1/sampling/override/list").json()
    assert (listing["selected_preset"], listing["presets"]) == ("Strict", ["Strict", "safe_defaults"])
    assert admin.get("/v1/sampling/overrides", headers=USER).json() == listing | {"presets": []}

    forced = job_for(admin, backend).sampling
    admin.post("/v1/sampling/override/unload")
    assert job_for(admin, backend).sampling == Sampling()
    switch(admin, overrides=listing["overrides"])
    assert job_for(admin, backend).sampling == forced


def test_overrides_in_the_config_lie_on_its_preset_and_a_models_own_on_those(start, home, backend, caplog):
    shared = {"override_preset": "safe_defaults", "top_p": {"override": 0.5}, "top_k": {"override": 40}}
    (home / "models" / "Beta" / "tabby_config.yml").write_text("model:\n  sampling:\n    min_p: {override: 0.2}\n")
    admin = start({"sampling": shared, "models": ["Alpha", "Beta"]}, sampling={"top_k": {"override": 5}})
    assert job_for(admin, backend).sampling == Sampling(temperature=0.8, top_p=0.5, min_p=0.05, top_k=5)
    assert job_for(admin, backend, model="Beta").sampling == Sampling(temperature=0.8, top_p=0.5, min_p=0.2, top_k=40)
    assert warnings_in(caplog) == []


def test_what_a_preset_cannot_set_is_a_warning_with_its_line(admin, home, backend, caplog):
    lines = ["temprature: 2", "add_bos_token: no", "stop: [2, END]", "reasoning_override: {top_k: {override: 1}}"]
    (home / "sampler_overrides" / "odd.yml").write_text("\n".join(lines))
    assert switch(admin, preset="odd").status_code == 200
    causes = ["did you mean 'temperature'", "add_bos_token", "token ids", "reasoning_override"]
    for line, (warning, cause) in enumerate(zip(warnings_in(caplog), causes, strict=True), 1):
        assert f"odd.yml, line {line}: " in warning
        assert cause in warning
    assert admin.get("/v1/sampling/overrides").json()["overrides"]["stop"]["override"] == ["END"]


def test_a_bad_switch_names_its_fault_and_changes_nothing(start, home, backend):
    admin = start(override_preset="safe_defaults")
    (home / "sampler_overrides" / "typo.yml").write_text("top_k: 1\ntop_p:\n  overide: 0.5\n")
    faults = [
        *(("no sampler preset", {"preset": name}) for name in ("../outside", "outside", str(home / "outside.yml"))),
        ("line 2: top_p takes override", {"preset": "typo"}),
        ("did you mean 'top_k'", {"overrides": {"topk": 1}}),
        ("top_p cannot be 1.5", {"overrides": {"top_p": {"override": 1.5}}}),
        ("max_tokens cannot be -5", {"overrides": {"max_tokens": -5}}),
        ("give preset", {}),
    ]
    for cause, body in faults:
        status, message = refusal(switch(admin, **body))
        assert (status, cause in message) == (400, True), message
    assert job_for(admin, backend).sampling.temperature == 0.8


def test_a_switch_reaches_the_first_model_although_it_is_out_of_memory(start, backend):
    admin = start({"models": ["Alpha", "Beta"]})

    def rest_alpha():
        admin.post("/api/generate", json={"model": "Alpha", "keep_alive": 0}).raise_for_status()
        assert [model["loaded"] for model in admin.get("/v1/status").json()["models"]] == [False, True]

    def choices_of(name):
        overrides = admin.get("/v1/sampling/overrides", params={"model": name}).json()["overrides"]
        return list(overrides), admin.get("/v1/model", params={"model": name}).json()["parameters"]["prompt_template"]

    rest_alpha()
    switch(admin, overrides={"top_k": 7}).raise_for_status()
    rest_alpha()
    admin.post("/v1/template/switch", json={"name": "chatml"}).raise_for_status()
    rest_alpha()
    assert choices_of("") == choices_of("Alpha") == (["top_k"], "chatml")
    assert choices_of("Beta") == ([], "default")
    assert refusal(admin.post("/v1/model/unload")) == (404, "the model 'Alpha' is not loaded; the models are: Beta")
    assert job_for(admin, backend).sampling.top_k == 7
