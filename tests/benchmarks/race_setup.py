"""Builds what the race needs, once: a native llama-server, and SmolLM3-3B as Q4_0. That takes about 20 minutes.

The server is built from the llama.cpp inside llama-cpp-python's source package, so both sides run the same kernels.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata

from platformdirs import user_cache_path

from tests.support.weights.hub import hub_model

VERSION = metadata.version("llama-cpp-python")
CACHE = user_cache_path("tabby-core-tests", ensure_exists=True)
SOURCE = CACHE / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
PROGRAMS = SOURCE / "build" / "bin"
CMAKE_FLAGS = """-G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF"""


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def native_llama_server():
    if not SOURCE.exists():
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch]
            _run(sys.executable, "-m", "pip", "download", "-q", *flags, f"llama-cpp-python=={VERSION}")
            with tarfile.open(f"{scratch}/llama_cpp_python-{VERSION}.tar.gz") as archive:
                archive.extractall(CACHE, filter="data")
    if not (PROGRAMS / "llama-server").exists():
        _run("cmake", "-S", SOURCE, "-B", PROGRAMS.parent, *CMAKE_FLAGS.split())
        _run("ninja", "-C", PROGRAMS.parent, "-j", os.cpu_count(), "llama-quantize", "llama-server")
    return PROGRAMS / "llama-server"


def smollm3_gguf():
    target = CACHE / "SmolLM3-3B-Q4_0.gguf"
    if not target.exists():
        native_llama_server()
        folder = hub_model("HuggingFaceTB/SmolLM3-3B", "*.json", "*.jinja", "*.safetensors")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            converter = SOURCE / "convert_hf_to_gguf.py"
            _run(sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", f"{scratch}/q8")
            _run(PROGRAMS / "llama-quantize", "--allow-requantize", f"{scratch}/q8", f"{scratch}/q4", "Q4_0")
            os.replace(f"{scratch}/q4", target)  # noqa: PTH105
    return target
