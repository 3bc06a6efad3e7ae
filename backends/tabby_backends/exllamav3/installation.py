"""Finds out whether ExLlamaV3 can run on this machine, without importing it, because importing it may compile it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tabby_core.api import Check
from tabby_core.stepping.machine import check_free_memory

EXTENSION = "exllamav3_ext"
# An older library ignores a job's salt without a word, so one key's prompts would serve another's.
OLDEST_VERSION = (1, 7, 4)
GIB_PER_COMPILER = 3  # about the RAM that one run of nvcc takes on torch's headers
INSTALL_COMMAND = "pip install 'tabby-core[exllamav3]'"
DOCTOR_ADVICE = "Run `tabby-core doctor` to see what is missing."
WHEEL_ADVICE = (
    "To avoid compiling, install the wheel from ExLlamaV3's GitHub releases that matches your Python, torch and CUDA."
)

_ARCHITECTURE = re.compile(r'^\s+arch_string = "(\w+)"', re.MULTILINE)
_ATTACHES = re.compile(r'"attach_target": True|^class \w+\(DFlash\w*Model\)', re.MULTILINE)
_NVCC_RELEASE = re.compile(r"release (?P<version>(?P<major>\d+)\.\d+)")
_GPU_PLATFORM = re.compile(r"""^(cuda|hip)\b[^=\n]*= ['"]([^'"]+)""", re.MULTILINE)
_DESCRIBE_GPUS = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch finds no GPU: the driver may be too old for this torch, or CUDA_VISIBLE_DEVICES may hide the GPU")
free = [torch.cuda.mem_get_info(index)[0] / 2**30 for index in range(torch.cuda.device_count())]
print(", ".join(f"{torch.cuda.get_device_name(index)} with {gib:.1f} GiB free" for index, gib in enumerate(free)))
"""


def problem() -> str | None:
    packages = _check_packages()
    if not packages.passed:
        return f"ExLlamaV3 is {packages.detail}: {packages.fix}"
    if not has_gpu():
        return f"ExLlamaV3 needs a GPU, and torch finds none. {DOCTOR_ADVICE}"
    for tool in triton_tools():
        if not tool.passed:
            return f"ExLlamaV3's attention is compiled at its first use, which needs the {tool.name}: {tool.fix}"
    missing = "" if is_compiled() else " or ".join(tool.name for tool in build_tools() if not tool.passed)
    if missing:
        return f"ExLlamaV3 must compile its extension, and found no fitting {missing}. {DOCTOR_ADVICE} {WHEEL_ADVICE}"
    return None


def checks() -> Iterator[Check]:
    """Yield the checks for `tabby-core doctor`. torch is imported only in a child process, with a time limit."""
    packages = _check_packages()
    yield packages
    platform, version = _gpu_platform()
    driver_fix = "sudo ubuntu-drivers install (on Ubuntu), and reboot; in Docker, pass --gpus all"
    if platform != "hip":
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        # Only torch's own answer decides, because some systems have a working driver and no nvidia-smi.
        yield Check.run("NVIDIA driver", query, driver_fix, optional=True, timeout=10)
    if packages.passed and platform:
        fix = f"install a driver that supports {platform} {version}: {driver_fix}" if platform == "cuda" else ""
        yield Check.run("GPU", [sys.executable, "-c", _DESCRIBE_GPUS], fix)
    elif packages.passed:
        fix = "pip install --force-reinstall torch (on Windows, with the index URL that pytorch.org gives for CUDA)"
        yield Check("GPU", passed=False, detail="torch is a CPU build", fix=fix)
    yield from triton_tools()
    if is_compiled():
        yield Check("extension", passed=True, detail="prebuilt")
    else:
        yield from build_tools()
        yield check_free_memory(GIB_PER_COMPILER, "compiling the extension")


def triton_tools() -> list[Check]:
    """Look for what Triton needs to build its launchers. The library's attention uses it, even in a prebuilt wheel."""
    if os.name == "nt":  # Triton for Windows brings its own.
        return []
    chosen = _compiler_named_by("CC")
    compiler = shutil.which(chosen) if chosen else shutil.which("gcc") or shutil.which("clang")
    header = Path(sysconfig.get_path("include"), "Python.h")
    headers_fix = f"sudo apt install python{sys.version_info.major}.{sys.version_info.minor}-dev"
    return [
        _found("C compiler", compiler, "sudo apt install build-essential"),
        _found("Python headers", str(header) if header.exists() else None, headers_fix),
    ]


def build_tools() -> list[Check]:
    """Look for the programs that torch runs to compile the extension."""
    path = search_path()
    platform, version = _gpu_platform()
    if platform == "hip":
        sdk = _folder_of("_rocm_sdk_core")  # ROCm may be installed as a Python package.
        bundled = shutil.which("hipcc", path=sdk / "bin") if sdk else None
        hipcc = bundled or _find_in_toolkit("hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm")
        toolkit = _found("ROCm toolkit", hipcc, "install ROCm, and set ROCM_HOME to its folder")
    else:
        package = "-".join(["cuda-toolkit", *version.split(".")[:2]]) if version else "cuda-toolkit"
        fix = f"sudo apt install {package} (from NVIDIA's repository), or set CUDA_HOME to an installed toolkit"
        nvcc = _find_in_toolkit("nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda")
        toolkit = _check_nvcc(nvcc, version, fix)
    tools = [toolkit, _found("ninja", shutil.which("ninja", path=path), "pip install ninja")]
    if os.name != "nt":  # On Windows the library searches for Visual Studio's compiler itself.
        compiler = _compiler_named_by("CXX") or "c++"
        tools.append(_found("C++ compiler", shutil.which(compiler, path=path), "sudo apt install build-essential"))
    return tools


def search_path() -> str:
    """Return PATH plus this environment's scripts folder, which holds ninja and is not on PATH until activated."""
    folders = [*os.environ.get("PATH", os.defpath).split(os.pathsep), sysconfig.get_path("scripts")]
    return os.pathsep.join(dict.fromkeys(folders))


@cache
def has_gpu() -> bool:
    """Ask torch in a child process, because importing it would cost the server hundreds of megabytes for good."""
    platform, _version = _gpu_platform()
    command = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return bool(platform) and Check.run("GPU", command, timeout=300).passed


def is_compiled() -> bool:
    """Return whether a prebuilt extension is installed. One that torch compiled earlier does not count."""
    return find_spec(EXTENSION) is not None


def architectures() -> frozenset[str]:
    """Return the architectures that the installed library implements, read from its source."""
    return frozenset(name for source in _architecture_sources() for name in _ARCHITECTURE.findall(source))


def is_attached_draft(folder: Path) -> bool:
    """Return whether a draft model reads the main model's states, as DFlash does. Only such a one allows images."""
    try:
        named = json.loads((folder / "config.json").read_bytes()).get("architectures") or ()
    except (OSError, ValueError):  # The load says what is wrong with it.
        return False
    sources = filter(_ATTACHES.search, _architecture_sources())
    return any(name in named for source in sources for name in _ARCHITECTURE.findall(source))


def _architecture_sources() -> list[str]:
    folder = _folder_of("exllamav3")
    return [file.read_text(encoding="utf-8") for file in folder.glob("architecture/*.py")] if folder else []


def _check_packages() -> Check:
    if find_spec("exllamav3") is None or find_spec("torch") is None:
        return Check("Python packages", passed=False, detail="not installed", fix=INSTALL_COMMAND)
    version = metadata.version("exllamav3")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_VERSION:
        return Check("Python packages", passed=False, detail=f"too old, at version {version}", fix=INSTALL_COMMAND)
    return Check("Python packages", passed=True, detail="installed")


def _gpu_platform() -> tuple[str, str]:
    """Return "cuda" or "hip" and the version that torch was built for, or empty strings for a CPU build."""
    folder = _folder_of("torch")
    found = folder and _GPU_PLATFORM.search((folder / "version.py").read_text(encoding="utf-8"))
    return (found[1], found[2]) if found else ("", "")


def _compiler_named_by(variable: str) -> str | None:
    """Return the last word of an environment variable, which may begin with a wrapper such as ccache."""
    words = os.environ.get(variable, "").split()
    return words[-1] if words else None


def _folder_of(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _find_in_toolkit(program: str, variables: tuple[str, ...], usual_folder: str) -> str | None:
    """Search as torch does: only in the folder that a variable names, or else on PATH and in the usual folder."""
    for variable in variables:
        if home := os.environ.get(variable):
            return shutil.which(program, path=Path(home, "bin"))
    return shutil.which(program, path=search_path()) or shutil.which(program, path=Path(usual_folder, "bin"))


def _check_nvcc(nvcc: str | None, torch_version: str, fix: str) -> Check:
    """Check that nvcc has the same major version of CUDA as torch. With another, the extension does not work."""
    if nvcc is None:
        return _found("CUDA toolkit", program=None, fix=fix)
    try:
        release = _NVCC_RELEASE.search(subprocess.check_output([nvcc, "--version"], text=True, timeout=40))
    except (OSError, subprocess.SubprocessError) as error:
        return Check("CUDA toolkit", passed=False, detail=f"{nvcc} cannot be run: {error}", fix=fix)
    if release and torch_version and release["major"] != torch_version.split(".")[0]:
        detail = f"{nvcc} is CUDA {release['version']}, and torch needs {torch_version}"
        return Check("CUDA toolkit", passed=False, detail=detail, fix=fix)
    return _found("CUDA toolkit", nvcc, fix)


def _found(name: str, program: str | None, fix: str) -> Check:
    return Check(name, program is not None, program or "not found", fix)
