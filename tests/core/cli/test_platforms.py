"""The server starts and answers without the names that macOS or Windows lacks. This is a simulation on Linux.

A `sitecustomize` module removes the names from every Python process, the server's children included. Other people's
libraries would try to load another system's binaries, so only the project's own modules see another `sys.platform`.
"""

import signal

import httpx
import pytest

from tests.core.cli.installing import install_flat_backend
from tests.support.client import calls_in, function_tool, named
from tests.support.models import model_folder
from tests.support.process import TABBY_CORE, free_port, healthy_process
from tests.support.schemas.forced_calls import closing_bias

NOT_ON_MACOS = {
    "os": ["memfd_create", "sched_getaffinity", "sched_setaffinity", "posix_fadvise", "fdatasync", "pipe2", "eventfd"],
    "select": ["epoll"],
    "socket": ["TCP_KEEPIDLE", "TCP_CORK", "TCP_QUICKACK", "TCP_USER_TIMEOUT"],
}
NOT_ON_WINDOWS = {
    "os": [*NOT_ON_MACOS["os"], "fork", "register_at_fork", "killpg", "setsid", "getuid", "fchmod", "fchown", "pread"],
    "select": ["epoll", "poll"],
    "socket": ["AF_UNIX", "SO_REUSEPORT", "TCP_CORK", "TCP_USER_TIMEOUT"],
    "signal": ["SIGHUP", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGQUIT", "SIGPIPE", "SIGCHLD", "alarm"],
}
PLATFORMS = {
    "darwin": (NOT_ON_MACOS, []),
    "win32": (NOT_ON_WINDOWS, ["resource", "fcntl", "pwd", "grp", "termios", "readline", "uvloop"]),
}

SITECUSTOMIZE = """
import builtins, os, sys, types, warnings

PLATFORM, (NAMES, MODULES) = {settings!r}
LINUX_FOLDERS = ("/proc/", "/sys/")
real_import = builtins.__import__


def view(module, **replaced):
    class View(types.ModuleType):
        def __getattr__(self, name):
            if name in NAMES.get(module.__name__, ()):
                raise AttributeError(f"{{PLATFORM}} has no {{module.__name__}}.{{name}}")
            return replaced[name] if name in replaced else getattr(module, name)

    return View(module.__name__)


def is_ours(globals):
    return (globals or {{}}).get("__name__", "").startswith("tabby_")


def simulating_import(name, globals=None, locals=None, fromlist=(), level=0):
    if is_ours(globals) and name in MODULES:
        raise ModuleNotFoundError(f"{{PLATFORM}} has no {{name}}")
    module = real_import(name, globals, locals, fromlist, level)
    if is_ours(globals) and name == "sys":
        return view(module, platform=PLATFORM)
    if is_ours(globals) and name in NAMES:
        return view(module, **({{"name": "nt"}} if (name, PLATFORM) == ("os", "win32") else {{}}))
    return module


def refuse_to_us():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"].startswith(("pathlib", "ctypes", "genericpath")):
        frame = frame.f_back
    if is_ours(frame.f_globals):
        raise FileNotFoundError(2, PLATFORM + " has no such file or function")


def audit(event, arguments):
    is_proc = event == "open" and str(arguments[0]).startswith(LINUX_FOLDERS)
    if is_proc or (event == "ctypes.dlsym" and arguments[1] == "prctl"):
        refuse_to_us()


def stat(path, *, real_stat=os.stat, **options):
    if str(path).startswith(LINUX_FOLDERS):
        refuse_to_us()
    return real_stat(path, **options)


builtins.__import__, os.stat = simulating_import, stat
sys.addaudithook(audit)
if PLATFORM == "win32":
    import asyncio, subprocess

    def refuse(*arguments, **options):
        raise NotImplementedError

    def without_pass_fds(self, *arguments, start=subprocess.Popen.__init__, **options):
        assert not options.get("pass_fds"), "pass_fds not supported on Windows."
        start(self, *arguments, **options)

    sys.modules["uvloop"] = None
    asyncio.SelectorEventLoop.add_signal_handler = refuse
    subprocess.Popen.__init__ = without_pass_fds
    warnings.filterwarnings("error", category=EncodingWarning, module="tabby_")  # its default is not UTF-8
"""


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_server_starts_makes_a_forced_call_and_stops(platform, tmp_path, smollm2):
    site, port = tmp_path / "site", free_port()
    environment = install_flat_backend(site)
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE.format(settings=(platform, PLATFORMS[platform])))
    environment |= {"PYTHONWARNDEFAULTENCODING": "1", "TABBY_DATA_DIR": str(tmp_path / "data")}
    command = [*TABBY_CORE, "serve", model_folder(tmp_path, tokenizer=True), "--port", str(port)]
    request = {
        "messages": [{"role": "user", "content": "When is high water?"}],
        "tools": [function_tool("get_tide", {"port": {"enum": ["Brest"]}}, ["port"], strict=True)],
        "tool_choice": named("get_tide"),
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "logit_bias": closing_bias(smollm2, others=()),
        "max_tokens": 200,
    }
    with healthy_process(command, port, tmp_path, environment=environment) as server:
        key = (tmp_path / "api_tokens.yml").read_text().partition("api_key: ")[2].split()[0]
        with httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=120) as client:
            answer = client.post("/v1/chat/completions", json=request).json()["choices"][0]
            assert calls_in(answer) == [("get_tide", {"port": "Brest"})], server.log()
            for path in ("/v1/health", "/v1/models", "/playground"):
                assert client.get(path).status_code == 200, server.log()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log()
    log = server.log()
    assert ("The model runs in process" in log, "curl.exe" in log) == (platform != "win32", platform == "win32")
    assert "failed" not in log
    assert "Traceback" not in log
