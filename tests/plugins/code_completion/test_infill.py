from tests.support.client import events_of
from tests.support.replay_engine import Script
from tests.support.waiting import wait_until

CODE = {"input_prefix": "def area(r):\n", "prompt": "    size = (", "input_suffix": "\n    return size\n"}
AROUND = "«<|fim_prefix|>»def area(r):\n    size = («<|fim_suffix|>»\n    return size\n«<|fim_middle|>»"
RING = [{"filename": "shapes.py", "text": "class Circle: pass\n", "time": [1, 2]}]
EDITOR = CODE | {"input_extra": RING, "id_slot": 0, "n_predict": 128, "n_indent": 4, "top_k": 40, "top_p": 0.9}
EDITOR |= {"stream": False, "samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500}
UNITS = ("n", "ms", "per_token_ms", "per_second")
TIMINGS = [f"timings/{phase}_{unit}" for phase in ("prompt", "predicted") for unit in UNITS]
WARM_UP = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": []}
WARM_UP |= {"t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}


def infill(editor, output="pass", **body):
    editor.engine.script = output if isinstance(output, Script) else Script(text=output)
    return editor.http.post("/infill", json=body).raise_for_status()


def chunks(count):
    return [{"filename": f"{n}.py", "text": f"value_{n} = {n}\n" * 5} for n in range(count)]


def test_llama_vim_s_request(editor):
    fields = ["content", *TIMINGS, "truncated", "tokens_cached", "timings/absent"]
    output = "r * r)\n    size *= PI\ndef other():\n    pass"
    response = infill(editor, output, **EDITOR, model="", stop=[], t_max_predict_ms=60_000, response_fields=fields)
    assert b'"content":"r * r)\\n    size *= PI"' in response.content
    reply = response.json()
    assert list(reply) == fields[:-1]
    assert reply["timings/prompt_n"] == len(editor.sent["prompt"])
    assert reply["timings/predicted_n"] > 0, "a suggestion that was ended early is counted too"
    header = "«<|repo_name|>»project\n«<|file_sep|>»shapes.py\nclass Circle: pass\n«<|file_sep|>»untitled\n"
    assert editor.sent_prompt == header + AROUND
    assert [editor.sent[key] for key in ("max_tokens", "temperature", "top_k")] == [128, 0, 40]


def test_llama_vscode_s_request(editor):
    replies = infill(editor, "r)\n\n", **EDITOR, n_cmpl=3, lora=[]).json()
    assert [(reply["index"], reply["content"]) for reply in replies] == [(0, "r)"), (1, "r)"), (2, "r)")]
    assert all(reply["generation_settings"]["n_ctx"] == 8192 and reply["timings"]["prompt_ms"] for reply in replies)
    assert sorted(request.body["temperature"] for request in editor.engine.requests) == [0, 0.8, 0.8]
    assert editor.http.post("/infill", json=EDITOR | {"n_cmpl": 10**9}).status_code == 400


def test_a_warm_up_generates_nothing_and_has_the_start_of_the_next_prompt(start):
    editor = start(context=1024)
    assert infill(editor, **WARM_UP, input_extra=chunks(30)).json() == {}
    assert editor.sent["max_tokens"] == 1
    warmed = editor.sent_prompt.partition("«<|fim_prefix|>»")[0]
    reply = infill(editor, **WARM_UP | {"response_fields": None}, n_cmpl=3).json()
    assert (reply["content"], reply["tokens_predicted"]) == ("", 0)

    reply = infill(editor, input_extra=chunks(30), input_prefix="x = 1\n" * 999, prompt="y =", n_predict=500).json()
    assert editor.sent_prompt.startswith(warmed + "«<|fim_prefix|>»x = 1\n")
    assert "value_29" in warmed
    assert "value_0" not in warmed, "the oldest chunks go first"
    assert reply["truncated"]
    assert len(editor.sent["prompt"]) <= 1024 - 128


def test_the_ring_is_not_limited_like_snippets_and_has_no_chunk_twice(editor):
    ring = [*chunks(40), {"filename": "copy.py", "text": chunks(1)[0]["text"].replace("\n", "\r\n")}, {"text": " \n"}]
    assert not infill(editor, **CODE, input_extra=ring).json()["truncated"]
    assert [editor.sent_prompt.count(f"value_{n} =") for n in range(40)] == [5] * 40
    assert editor.sent_prompt.count("«<|file_sep|>»") == 41


def test_markers_in_the_request_stay_text(editor):
    marker = "<|fim_middle|>"
    infill(editor, input_prefix=marker, input_suffix=marker, input_extra=[{"filename": marker, "text": marker}])
    assert (editor.sent_prompt.count(marker), editor.sent_prompt.count(f"«{marker}»")) == (5, 1)


def test_without_markers_each_chunk_is_a_comment_of_its_own_language(start):
    editor = start(())
    assert infill(editor).json()["content"] == ""
    assert not editor.engine.requests, "there was nothing to continue"
    infill(editor, prompt="P", input_extra=[{"filename": "a.py", "text": "A"}, {"filename": "b.rs", "text": "B"}])
    assert editor.sent_prompt == "# Path: a.py\n# A\n\n// Path: b.rs\n// B\n\nP"


def test_a_crlf_file_gives_the_same_prompt_and_gets_crlf(editor):
    reply = infill(editor, "1)\n    b", **{key: text.replace("\n", "\r\n") for key, text in CODE.items()}).json()
    assert (editor.sent_prompt, reply["content"]) == (AROUND, "1)\r\n    b")


def test_limits_and_stops(editor):
    reply = infill(editor, "a\n\n    b<|file_sep|>c", **CODE).json()
    assert (reply["content"], editor.sent["max_tokens"]) == ("a\n\n    b", 128)
    reply = infill(editor, "a; b", **CODE, stop=[";"], n_predict=-1, repeat_penalty=1.5).json()
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("a", "word", ";")
    assert (editor.sent["max_tokens"], editor.sent["repetition_penalty"]) == (8192 - len(editor.sent["prompt"]), 1.5)
    for field, value in (("n_predict", -2), ("input_extra", [{"filename": "a"}]), ("input_prefix", 1)):
        refusal = editor.http.post("/infill", json={field: value})
        assert (refusal.status_code, refusal.json()["error"]["param"][: len(field)]) == (400, field)


def test_the_time_limit_applies_only_once_there_is_a_whole_line(start):
    editor = start(timeout=600)
    slow = Script(text="\n    no line has ended", delay=0.01)
    assert infill(editor, slow, **CODE, t_max_predict_ms=1).json()["content"] == slow.text
    reply = infill(editor, Script(text="first\n    sec", end="hang"), **CODE, t_max_predict_ms=20).json()
    assert (reply["content"], reply["stop_type"]) == ("first", "limit")
    wait_until(lambda: editor.engine.stats["open"] == 0)


def test_an_engine_that_hangs_is_a_504(start):
    editor = start(timeout=0.2)
    editor.engine.script = Script(text="a", end="hang")
    assert editor.http.post("/infill", json=CODE).status_code == 504


def test_a_stream(editor):
    *pieces, last = events_of(infill(editor, "r * r)\n    size *= PI\nend", **EDITOR | {"stream": True}))
    assert "".join(piece["content"] for piece in pieces) == "r * r)\n    size *= PI"
    assert [event["stop"] for event in (*pieces, last)] == [False] * len(pieces) + [True]
    assert last["content"] == ""
    assert last["timings"]["prompt_n"]
