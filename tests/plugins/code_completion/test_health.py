import os
import platform
import subprocess
from datetime import datetime
from types import SimpleNamespace

import pytest

from tabby_core.api import ApiError
from tabby_plugins.code_completion.health import health as report_health
from tabby_plugins.code_completion.version import output_of
from tests.support.files import ROOT
from tests.support.process import serve_process
from tests.support.waiting import wait_until


def test_health_tells_of_this_machine_and_this_code(start, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'First GPU'; echo 'Second GPU'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    editor = start(server=serve_process)
    health = editor.http.get("/v1/health", headers={"Content-Type": "application/json"}).json()
    assert editor.http.post("/v1/health").json() == health

    version = health.pop("version")
    assert health.pop("cpu_info") in subprocess.check_output(["lscpu"], text=True)
    assert health == {
        "model": "coder",
        "chat_model": health["chat_model"] and "coder",
        "device": "remote",
        "arch": platform.machine(),
        "cpu_count": os.cpu_count(),
        "cuda_devices": ["First GPU", "Second GPU"],
    }
    assert datetime.fromisoformat(version["build_timestamp"]).date().isoformat() == version["build_date"]
    assert version["git_sha"] in (output_of("git", "-C", ROOT, "rev-list", "HEAD").split() or [""])
    assert editor.http.get("/v1beta/server_setting").json() == {"disable_client_side_telemetry": True}


def test_polling_lets_a_model_rest_and_still_names_it(start):
    editor = start(keys={"idle_unload_seconds": 0.1})

    def polls_a_resting_model():
        health = editor.http.get("/v1/health").json()
        assert (health["model"], health["device"]) == ("coder", "remote")
        return not editor.server.services.models.loaded()

    wait_until(polls_a_resting_model)
    assert polls_a_resting_model(), "asking did not load it again"


@pytest.mark.parametrize(("starting", "cause"), [(True, "loading"), (False, "No such model")])
async def test_without_its_model_health_is_503_so_that_editors_ask_again(starting, cause):
    async def describe(name, task):
        raise ApiError("No such model.", status=404)

    with pytest.raises(ApiError, match=cause) as refusal:
        await report_health(SimpleNamespace(starting=starting, describe=describe), "coder", None)
    assert refusal.value.status == 503
