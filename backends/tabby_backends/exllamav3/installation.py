"""Finds out whether ExLlamaV3 can run on this machine, without importing it, because importing it may compile it."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tabby_core.api import Check
from tabby_core.stepping.machine import check_free_memory

EXTENSION = "exllamav3_ext"
GIB_PER_COMPILER = 3  # This is an estimate of the RAM that one run of nvcc takes on torch's headers.
INSTALL_COMMAND = "pip install 'tabby-core[exllamav3]'"
DOCTOR_ADVICE = "Run `tabby-core doctor` to see what is missing."
WHEEL_ADVICE = (
    "To avoid compiling, install the wheel from ExLlamaV3's GitHub releases that matches your Python, torch and CUDA."
)

_ARCHITECTURE = re.compile(r'^\s+arch_string = "(\w+)"', re.MULTILINE)
_GPU_PLATFORM = re.compile(r"""^(cuda|hip)\b[^=\n]*= ['"]([^'"]+)""", re.MULTILINE)
_DESCRIBE_GPUS = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch finds no GPU: the driver may be too old for this torch, or CUDA_VISIBLE_DEVICES may hide the GPU")
free = [torch.cuda.mem_get_info(index)[0] / 2**30 for index in range(torch.cuda.device_count())]
print(", ".join(f"{torch.cuda.get_device_name(index)} with {gib:.1f} GiB free" for index, gib in enumerate(free)))
"""


def problem() -> str | None:
    """Return the first reason why the backend cannot run, or None."""
    if not _is_installed():
        return f"ExLlamaV3 is not installed: {INSTALL_COMMAND}"
    if not has_gpu():
        return f"ExLlamaV3 needs a GPU, and torch finds none. {DOCTOR_ADVICE}"
    if not is_compiled() and (missing := [check.name for check in build_tools() if not check.passed]):
        return (
            f"ExLlamaV3 must compile its extension, and found no {' or '.join(missing)}. {DOCTOR_ADVICE} {WHEEL_ADVICE}"
        )
    return None


def checks() -> Iterator[Check]:
    """Yield the checks for `tabby-core doctor`. torch is imported only in a child process, with a time limit."""
    installed = _is_installed()
    yield Check("Python packages", installed, "installed" if installed else "not installed", INSTALL_COMMAND)
    platform, version = _gpu_platform()
    driver_fix = "sudo ubuntu-drivers install (on Ubuntu), and reboot; in Docker, pass --gpus all"
    if platform != "hip":
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        # Only torch's own answer decides, because some systems have a working driver and no nvidia-smi.
        yield Check.run("NVIDIA driver", query, driver_fix, optional=True, timeout=10)
    if installed and platform:
        fix = f"install a driver that supports {platform} {version}: {driver_fix}" if platform == "cuda" else ""
        yield Check.run("GPU", [sys.executable, "-c", _DESCRIBE_GPUS], fix)
    elif installed:
        fix = "pip install --force-reinstall torch (on Windows, with the index URL that pytorch.org gives for CUDA)"
        yield Check("GPU", False, "torch is a CPU build", fix)
    if is_compiled():
        yield Check("extension", True, "prebuilt, so nothing needs compiling")
    else:
        yield from build_tools()
        yield check_free_memory(GIB_PER_COMPILER, "compiling the extension")


def build_tools() -> list[Check]:
    """Look for the programs that torch runs to compile the extension."""
    path = search_path()
    platform, version = _gpu_platform()
    if platform == "hip":
        sdk = find_spec("_rocm_sdk_core")
        bundled = sdk and sdk.origin and shutil.which("hipcc", path=Path(sdk.origin).parent / "bin")
        hipcc = bundled or _find_in_toolkit("hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm")
        toolkit = _found("ROCm toolkit", hipcc, "install ROCm, and set ROCM_HOME to its folder")
    else:
        package = "-".join(["cuda-toolkit", *version.split(".")[:2]]) if version else "cuda-toolkit"
        fix = f"sudo apt install {package} (from NVIDIA's repository), or set CUDA_HOME to an installed toolkit"
        toolkit = _found("CUDA toolkit", _find_in_toolkit("nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"), fix)
    tools = [toolkit, _found("ninja", shutil.which("ninja", path=path), "pip install ninja")]
    if os.name != "nt":  # On Windows the library searches for Visual Studio's compiler itself.
        compiler = (os.environ.get("CXX", "").split() or ["c++"])[-1]  # CXX may begin with a wrapper such as ccache.
        tools.append(_found("C++ compiler", shutil.which(compiler, path=path), "sudo apt install build-essential"))
    return tools


def search_path() -> str:
    """Return PATH plus this environment's scripts folder, which holds ninja and is not on PATH until activated."""
    folders = [*os.environ.get("PATH", os.defpath).split(os.pathsep), sysconfig.get_path("scripts")]
    return os.pathsep.join(dict.fromkeys(folders))


def has_gpu() -> bool:
    if not _gpu_platform()[0]:  # A CPU build needs no import, which would take seconds and hundreds of megabytes.
        return False
    import torch

    return torch.cuda.is_available()


def is_compiled() -> bool:
    """Return whether a prebuilt extension is installed. One that torch compiled earlier does not count."""
    return find_spec(EXTENSION) is not None


def architectures() -> frozenset[str]:
    """Return the architectures that the installed library implements, read from its source."""
    spec = find_spec("exllamav3")
    if spec is None or spec.origin is None:
        return frozenset()
    files = Path(spec.origin).parent.glob("architecture/*.py")
    return frozenset(name for file in files for name in _ARCHITECTURE.findall(file.read_text(encoding="utf-8")))


def _is_installed() -> bool:
    return find_spec("exllamav3") is not None and find_spec("torch") is not None


def _gpu_platform() -> tuple[str, str]:
    """Return "cuda" or "hip" and the version that torch was built for, or empty strings for a CPU build."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return "", ""
    found = _GPU_PLATFORM.search(Path(spec.origin).with_name("version.py").read_text(encoding="utf-8"))
    return (found[1], found[2]) if found else ("", "")


def _find_in_toolkit(program: str, variables: tuple[str, ...], usual_folder: str) -> str | None:
    """Search as torch does: only in the folder that a variable names, or else on PATH and in the usual folder."""
    if home := next(filter(None, map(os.environ.get, variables)), None):
        return shutil.which(program, path=Path(home, "bin"))
    return shutil.which(program, path=search_path()) or shutil.which(program, path=Path(usual_folder, "bin"))


def _found(name: str, program: str | None, fix: str) -> Check:
    return Check(name, program is not None, program or "not found", fix)
