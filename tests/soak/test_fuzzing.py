import os
import subprocess
import sys

import pytest

from tests.support.files import ROOT
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.scripted_server import SCRIPTED_SERVER

pytestmark = pytest.mark.soak

SECONDS = os.environ.get("TABBY_FUZZ_SECONDS", "600")


def test_fuzzing_the_parser_and_requests_finds_nothing(tmp_path):
    flags = [
        f"-max_total_time={SECONDS}",
        "-seed=1",
        "-max_len=64",
        "-len_control=0",
        "-timeout=120",
        "-rss_limit_mb=4096",
        f"-artifact_prefix={tmp_path}/",
    ]
    runs = {}
    for target in ("parser", "requests"):
        with (tmp_path / target).open("wb") as log:
            runs[target] = subprocess.Popen(
                [sys.executable, "-m", "tests.soak.fuzz", target, *flags], cwd=ROOT, stdout=log, stderr=log
            )
    for target, status in {target: run.wait() for target, run in runs.items()}.items():
        log = (tmp_path / target).read_text(errors="replace")
        assert status == 0, log[-6000:]
        print(f"\n{target}: {log.splitlines()[-1]}", end="")


def test_schemathesis_finds_no_500_on_our_own_document(tmp_path):
    model = {"model_dir": tmp_path, "model_name": model_folder(tmp_path, tokenizer=True), "backend": "scripted"}
    with serve_process({"model": model}, program=SCRIPTED_SERVER) as server:
        # 501, 502 and 503 are answers of their own: no index, no call from a scripted model, or no model.
        (tmp_path / "schemathesis.toml").write_text(
            '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 501, 502, 503]\n'
        )
        flags = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "100",
            "--seed",
            "1",
            "--suppress-health-check",
            "all",
        ]
        # Unloading would leave the other routes without a model to try.
        flags += ["--exclude-path", "/v1/model/unload", "--phases", "fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", server.url + "/openapi.json", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout[-1200:])
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr
        assert "Traceback" not in server.log(), server.log()[-4000:]
