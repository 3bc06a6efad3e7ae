import asyncio
import json
import subprocess
import threading
from contextlib import ExitStack

import httpx
import pytest
import tokenizers

from tabby_core.testing import serve
from tests.support.process import TABBY_CORE
from tests.support.replay_engine import ReplayEngine, Script

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")


class Editor:
    """A client of a real server. The server's model has a token for each byte and each marker, and plays a script."""

    def __init__(self, folder, engine, markers, *, has_tokenizer):
        self.folder, self.engine, self.model = folder, engine, folder / "coder"
        self.model.mkdir(parents=True)
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = tokenizers.decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<|endoftext|>"])
        self.tokenizer.add_tokens(list(markers))  # not special, as in several real vocabularies
        self.added = {id_: token.content for id_, token in self.tokenizer.get_added_tokens_decoder().items()}
        added = {id_: {"content": token} for id_, token in self.added.items()}
        config = {"added_tokens_decoder": added, "eos_token": "<|endoftext|>"}
        (self.model / "tokenizer_config.json").write_text(json.dumps(config))
        if has_tokenizer:
            self.tokenizer.save(str(self.model / "tokenizer.json"))

    def post(self, prefix, suffix=None, *, language="python", debug=None, **segments):
        body = {"language": language, "segments": {"prefix": prefix, "suffix": suffix, **segments}}
        return self.http.post("/v1/completions", json=body | {"debug_options": debug})

    def complete(self, *arguments, output="pass", **options):
        self.engine.script = Script(text=output)
        return self.post(*arguments, **options).raise_for_status().json()["choices"][0]["text"]

    def prompt(self, *arguments, **options):
        """Request a completion, and return its `sent_prompt`."""
        self.complete(*arguments, **options)
        return self.sent_prompt

    @property
    def sent_prompt(self):
        """The last prompt that the engine got, with «» around each added token."""
        runs = [[]]
        for id_ in self.sent["prompt"]:
            if id_ in self.added:
                runs += [f"«{self.added[id_]}»", []]
            else:
                runs[-1].append(id_)
        return "".join(run if isinstance(run, str) else self.tokenizer.decode(run) for run in runs)

    @property
    def sent(self):
        return self.engine.requests[-1].body

    def command(self, *arguments):
        return subprocess.run([*TABBY_CORE, *arguments], cwd=self.folder, check=True, capture_output=True, text=True)

    def index(self, files):
        for path, text in files.items():
            (self.folder / "repository").mkdir(exist_ok=True)
            (self.folder / "repository" / path).write_text(text)
        self.command("index", "repository")


@pytest.fixture
def engine():
    loop = asyncio.new_event_loop()
    engine = loop.run_until_complete(ReplayEngine(Script(text="pass"), owned_by="vllm").start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield engine
    asyncio.run_coroutine_threadsafe(engine.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def start(tmp_path, engine):
    """Return a function that starts a server, once in a test.

    `keys` are added to the model's config, and its other keywords are `code_completion` settings.
    """

    def start(
        markers=QWEN,
        *,
        has_tokenizer=True,
        context=8192,
        server=serve,
        plugins=None,
        keys=None,
        template=None,
        **settings,
    ):
        editor = Editor(tmp_path, engine, markers, has_tokenizer=has_tokenizer)
        if template:
            (editor.model / "chat_template.jinja").write_text(template)
        model = {"model_name": str(editor.model), "backend": "remote", "remote_url": engine.url, "max_seq_len": context}
        config = {"model": model | (keys or {}), "data_dir": str(tmp_path / "data"), "code_completion": settings}
        (tmp_path / "config.yml").write_text(json.dumps(config))
        editor.server = stack.enter_context(server(config, plugins=plugins) if plugins else server(config))
        editor.http = stack.enter_context(httpx.Client(base_url=editor.server.url, timeout=30))
        return editor

    with ExitStack() as stack:
        yield start


@pytest.fixture
def editor(start):
    return start()
