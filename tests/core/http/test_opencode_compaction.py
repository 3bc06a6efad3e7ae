"""The reply that makes opencode compact. tests/clients/test_opencode.py runs the real client."""

import json

from tests.support.sdks import scripted_stage

HI = {"role": "user", "content": "Hi"}
LONG = {"role": "assistant", "content": "word " * 99}
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def test_opencode_is_asked_to_compact_once_and_only_where_that_can_help(tmp_path):
    with scripted_stage(tmp_path) as stage:

        def overflow(session, messages=(HI, LONG, HI, LONG, HI), tools=TOOLS):
            body = {"model": "SMALL", "messages": messages, "tools": tools, "stream": True}
            return stage.http.post("/v1/chat/completions", json=body, headers={"x-opencode-session-id": session})

        chunk = json.loads(overflow("a").text.partition("\n")[0].removeprefix("data: "))
        assert (chunk["usage"]["prompt_tokens"] > 200, chunk["model"]) == (True, "small")
        for refused in (overflow("a"), overflow(""), overflow("b", tools=None), overflow("c", (HI, LONG, HI))):
            assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
