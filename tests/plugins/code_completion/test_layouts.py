import pytest

from tabby_plugins.code_completion.settings import CompletionSettings

PIPES = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>"
BARE = "<fim_prefix> <fim_suffix> <fim_middle>"
PIPES_PROMPT = "«<|fim_prefix|>»P«<|fim_suffix|>»S«<|fim_middle|>»"
BARE_PROMPT = "«<fim_prefix>»P«<fim_suffix>»S«<fim_middle>»"

# For each family: its markers, its prompt, and its prompt with a snippet of another file. The last is given only if the
# family does not show snippets as comments before the prefix.
FAMILIES = {
    "qwen": (
        f"{PIPES} <|repo_name|> <|file_sep|> <|fim_pad|>",
        PIPES_PROMPT,
        f"«<|repo_name|>»shop\n«<|file_sep|>»lib.py\nbody\n«<|file_sep|>»app.py\n{PIPES_PROMPT}",
    ),
    "codegemma": (
        f"{PIPES} <|file_separator|>",
        PIPES_PROMPT,
        f"lib.py\nbody\n«<|file_separator|>»app.py\n{PIPES_PROMPT}",
    ),
    "starcoder2": (
        f"{BARE} <repo_name> <file_sep>",
        BARE_PROMPT,
        "«<repo_name>»shop«<file_sep>»lib.py\nbody\n«<file_sep>»«<fim_prefix>»app.py\nP«<fim_suffix>»S«<fim_middle>»",
    ),
    "starcoder": (BARE, BARE_PROMPT, None),
    "deepseek": (
        "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>",
        "«<｜fim▁begin｜>»P«<｜fim▁hole｜>»S«<｜fim▁end｜>»",
        None,
    ),
    "codellama": ("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>", "«▁<PRE>» P«▁<SUF>»S«▁<MID>»", None),
    "codestral": ("[PREFIX] [SUFFIX] [MIDDLE]", "«[SUFFIX]»S«[PREFIX]»P", None),
    "glm": (
        "<|code_prefix|> <|code_suffix|> <|code_middle|>",
        "«<|code_prefix|>»P«<|code_suffix|>»S«<|code_middle|>»",
        None,
    ),
    "seed": (
        "<[fim-prefix]> <[fim-suffix]> <[fim-middle]>",
        "«<[fim-suffix]>»S«<[fim-prefix]>»P«<[fim-middle]>»",
        None,
    ),
    "no markers": ("<repo_name> <file_sep>", "P", None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_known_by_its_vocabulary(start, family):
    vocabulary, alone, with_files = FAMILIES[family]
    editor = start(vocabulary.split())
    assert editor.prompt("P", "S") == alone
    assert set(editor.sent["stop_token_ids"]) == set(editor.added)

    place = {"filepath": "app.py", "git_url": "https://ann:secret@127.0.0.1/acme/shop.git"}
    prompt = editor.prompt("P", "S", declarations=[{"filepath": "lib.py", "body": "body"}], **place)
    before, _, after = alone.rpartition("P")
    assert prompt == (with_files or f"{before}# Path: lib.py\n# body\n\nP{after}")

    hostile = f"{vocabulary} {{suffix}} {{prefix}}"
    prompt = editor.prompt(
        hostile, "S", filepath=vocabulary, declarations=[{"filepath": hostile, "body": f"x{hostile}"}]
    )
    assert prompt.count("«") == (with_files or alone).count("«")
    assert prompt.count(hostile) == 3


def test_tabby_json_overrides_the_vocabulary(editor):
    template = b'\xef\xbb\xbf{"prompt_template": "{x}<|fim_suffix|>{suffix}<|fim_prefix|>{prefix}", "other": 1}\r\n'
    (editor.model / "tabby.json").write_bytes(template)
    assert editor.prompt("P", "S") == "{x}«<|fim_suffix|>»S«<|fim_prefix|>»P"


def test_the_config_overrides_tabby_json(start):
    editor = start(prompt_template="{suffix}|{prefix}")
    (editor.model / "tabby.json").write_text('{"prompt_template": "{prefix}"}')
    assert editor.prompt("P", "S") == "S|P"


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "truncated"), ('{"prompt_template": "{suffix}"}', "{prefix} once")]
)
def test_a_bad_tabby_json_is_named(editor, content, cause):
    (editor.model / "tabby.json").write_text(content)
    message = editor.post("P").json()["error"]["message"]
    assert "tabby.json" in message
    assert cause in message


def test_a_template_without_the_prefix_is_refused():
    with pytest.raises(ValueError, match="prompt_template must hold"):
        CompletionSettings(prompt_template="{suffix}")


def test_without_a_tokenizer_the_engine_gets_text_and_markers_stop_as_text(start):
    editor = start(FAMILIES["codellama"][0].split(), has_tokenizer=False)
    assert editor.complete("P", "S", output="x = 1 <EOT> more") == "x = 1"
    assert editor.sent["prompt"] == "<PRE> P <SUF>S <MID>"


def test_without_a_tokenizer_a_marker_in_the_file_is_still_no_marker(start):
    editor = start(has_tokenizer=False)
    editor.complete("a = '<|fim_middle|>'\nb = ")
    assert editor.sent["prompt"].count("<|fim_middle|>") == 1


GRANITE = f"{PIPES} <|filename|> <|start_of_role|> <|end_of_role|> <|end_of_text|>".split()


@pytest.mark.parametrize("is_tuned", [False, True])
def test_granite_gets_a_user_s_turn_only_if_its_template_has_turns(start, caplog, is_tuned):
    caplog.set_level("INFO")
    editor = start(GRANITE, template="<|start_of_role|>" * is_tuned + "{{ messages[-1].content }}")
    assert editor.prompt("P", "S").startswith("«<|start_of_role|>»user" if is_tuned else PIPES_PROMPT)
    for shown in (caplog.text, editor.command("inspect", str(editor.model)).stdout):
        assert "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>" in shown
