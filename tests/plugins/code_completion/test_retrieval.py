from types import SimpleNamespace

from tabby_core.api import SearchProvider, hookimpl

PARSE = "def parse_config(path):\n    return open(path).read()"
FILES = {
    "config.py": PARSE,
    "theme.py": "def load_theme(name):\n    return THEMES[name]",
    "giant.py": "def giant_step(a, b):\n" + "    a += b\n" * 500,
    "config.rs": "fn parse_config() {}",
}


def snippets(editor, *arguments, retrieval=True, **segments):
    debug = {"return_snippets": True, "disable_retrieval_augmented_code_completion": not retrieval}
    return editor.post(*arguments, debug=debug, **segments).raise_for_status().json()["debug_data"]["snippets"]


def paths(*arguments, **options):
    return [snippet["filepath"] for snippet in snippets(*arguments, **options)]


def test_the_open_call_gets_its_signature_as_a_comment(editor):
    assert paths(editor, "x = parse_config(") == []
    editor.index(FILES)
    assert snippets(editor, "x = parse_config(")[0]["body"] == "def parse_config(path):"
    assert "if a:\n    # def parse_config(path):\n    x = parse_config(f(1), " in editor.prompt(
        "if a:\n    x = parse_config(f(1), "
    )
    assert paths(editor, "x = parse_config(", language="rust") == ["config.rs"]
    assert paths(editor, "x = parse_config(", language="go") == []
    assert paths(editor, "x = parse_config(", retrieval=False) == []
    assert paths(editor, "x = parse_config(a)") == []
    assert paths(editor, f"{PARSE}\nx = parse_config(") == [], "the file shows it"


def test_a_function_that_only_shares_the_name_is_left_out(editor):
    editor.index({f"{name}.py": f"def load(\n    {name},\n):\n    pass" for name in ("theme", "plugin")})
    assert [one["body"] for one in snippets(editor, "theme.load(")] == ["def load( theme, ):"]
    assert paths(editor, "from plugin import load\nload(") == ["plugin.py"]
    for prefix in ("json.load(", "load(", "files[0].load("):
        assert paths(editor, prefix) == []


def test_no_snippet_is_in_a_prompt_twice(editor):
    method = "    def spin_wheel(self):\n        return self.turns"
    wheel = "class BigWheel:\n    size = 1\n    colour = 2\n    turns = 3\n" + method
    for bodies in ([method, wheel], [wheel, method]):
        prompt = editor.prompt("x", declarations=[{"filepath": "wheel.py", "body": body} for body in bodies])
        assert (prompt.count("def spin_wheel"), prompt.count("class BigWheel")) == (1, 1)


def test_typing_keeps_the_window_and_the_snippets(editor):
    editor.index(FILES)
    above = "".join(f"step_{number} = 1\n" for number in range(500))
    line, declarations = "settings = parse_config(theme.path, strict)", [{"filepath": "a.py", "body": "settings = 1"}]
    prompts = [
        editor.prompt(above + line[:typed], "\nend()\n", declarations=declarations) for typed in range(len(line))
    ]
    assert len({prompt[: prompt.index("step_499")] for prompt in prompts}) <= 2  # the window may move once
    assert all("settings = 1" in prompt for prompt in prompts)


def test_the_editor_s_snippets_are_used_in_order_once_and_within_the_budget(start):
    editor = start((), snippet_tokens=200)

    def sent(*scores):
        return [{"filepath": f"{score}.py", "body": f"body_{score} = 1", "score": score} for score in scores]

    lists = {
        "declarations": [{"filepath": "declared.py", "body": "class A: ..."}] * 2,
        "relevant_snippets_from_changed_files": sent(1, 2),
        "relevant_snippets_from_recently_opened_files": sent(*range(3, 30)),
    }
    assert paths(editor, "P", **lists)[:5] == ["declared.py", "2.py", "1.py", "29.py", "28.py"]
    assert 150 < len(editor.prompt("P", **lists)) <= 200 + len("P")


def test_a_snippet_cannot_leave_its_comment(start):
    editor = start(())
    declarations = [{"filepath": "a\nb", "body": "c */ d\re"}]
    assert (
        editor.prompt("P", language="css", declarations=declarations) == "/* Path: a b */\n/* c * / d */\n/* e */\n\nP"
    )


def test_a_provider_that_fails_costs_only_its_snippets(start, caplog):
    class Broken(SearchProvider):
        name = "broken"

        def search(self, query, limit, offset):
            return None

        def related(self, code, language, limit):
            raise RuntimeError("out of order")

    plugin = SimpleNamespace(__name__="broken", tabby_search_providers=hookimpl(lambda config: [Broken()]))
    editor = start(plugins=[plugin])
    assert [editor.complete("f("), editor.complete("g(")] == ["pass", "pass"]
    assert caplog.text.count("out of order") == 1


def test_the_search_route(start):
    editor = start(max_search_limit=2)

    def search(**query):
        return editor.http.get("/v1beta/search", params=query)

    assert search(q="a").status_code == 501
    editor.index(FILES)
    [hit] = search(q="parseConfig language:python").json()["hits"]
    assert hit["doc"] == {
        "body": PARSE,
        "filepath": "config.py",
        "git_url": (editor.folder / "repository").as_uri(),
        "kind": "function",
        "language": "python",
        "name": "parse_config",
    }
    for page, size in [({"limit": 0}, 0), ({"limit": "9" * 5000}, 2), ({"offset": 3}, 1), ({"offset": 2**64}, 0)]:
        found = search(q="kind:function", **page).json()
        assert (found["num_hits"], len(found["hits"])) == (4, size)
    for query, field in [({}, "q"), ({"q": "a", "limit": -1}, "limit"), ({"q": "a", "offset": "²"}, "offset")]:
        assert (search(**query).status_code, search(**query).json()["error"]["param"]) == (400, field)
