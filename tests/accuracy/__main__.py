"""Scores an OpenAI-compatible server on a sample of the Berkeley Function Calling Leaderboard.

nox -s accuracy -- http://127.0.0.1:5000/v1 --api-key KEY --save constrained.jsonl
"""

import argparse
import json
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

import httpx

from tests.accuracy.cases import CATEGORIES, sample
from tests.accuracy.scoring import calls_in, is_right, is_valid


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's address, with /v1")
    parser.add_argument("--wheel", type=Path, required=True, help="the bfcl-eval wheel, which nox downloads")
    parser.add_argument("--model", default="", help="the model to name in each request")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--max-characters", type=int, help="draw only cases whose tools and messages are this short")
    parser.add_argument("--parallel", type=int, default=1, help="how many requests to have open at once")
    parser.add_argument("--thinking", action="store_true", help="turn the template's thinking on")
    parser.add_argument("--read-content", action="store_true", help="also read <tool_call> blocks from the content")
    parser.add_argument("--save", type=Path, help="keep the replies in this file; a later run asks only what it lacks")
    parser.add_argument("--compare", type=Path, help="print the cases that this saved run scored differently")
    return parser.parse_args()


def ask(client, case, options):
    body = {
        "model": options.model,
        "messages": case.messages,
        "tools": case.tools,
        "temperature": 0,
        "max_tokens": options.max_tokens,
        "chat_template_kwargs": {"enable_thinking": options.thinking},
    }
    try:
        response = client.post("chat/completions", json=body)
    except httpx.HTTPError as error:
        raise ConnectionError(f"No answer from {options.url}: {error}") from None
    if response.status_code in (401, 403, 404):
        raise ConnectionError(f"{response.url} answers {response.status_code}: {response.text[:300]}")
    if response.status_code != 200:
        return {"id": case.id, "calls": [], "error": response.text}
    message = response.json()["choices"][0]["message"]
    return {"id": case.id, "calls": calls_in(message, read_content=options.read_content), "message": message}


def read_saved(file):
    lines = file.read_text().splitlines() if file and file.exists() else []
    return {reply["id"]: reply for reply in map(json.loads, lines)}


def is_right_reply(reply, case):
    return "error" not in reply and is_right(reply["calls"], case)


def report(cases, replies):
    for category in (*CATEGORIES, "all"):
        scores = [is_right_reply(replies[case.id], case) for case in cases if category in (case.category, "all")]
        print(f"{category:<12} {sum(scores):>4} of {len(scores)} right")
    validity = [is_valid(call, case.tools) for case in cases for call in replies[case.id]["calls"]]
    print(f"{'calls':<12} {sum(validity):>4} of {len(validity)} valid")
    print(f"{'errors':<12} {sum('error' in replies[case.id] for case in cases):>4}")


def report_differences(cases, replies, others):
    for case in cases:
        here, there = replies[case.id], others.get(case.id)
        if there and is_right_reply(here, case) != is_right_reply(there, case):
            print(f"\n{case.id} is {'right' if is_right_reply(here, case) else 'wrong'} only in this run")
            print(f"  expected: {case.expected}\n  this run: {here['calls']}\n  the other: {there['calls']}")


def main():
    options = read_options()
    cases = sample(options.wheel, options.cases, options.seed, options.max_characters)
    replies = read_saved(options.save)
    missing = [case for case in cases if case.id not in replies]
    headers = {"authorization": f"Bearer {options.api_key}"}
    with (
        httpx.Client(base_url=options.url, headers=headers, timeout=7200) as client,
        ThreadPool(options.parallel) as pool,
    ):
        for case, reply in pool.imap_unordered(lambda case: (case, ask(client, case, options)), missing):
            replies[case.id] = reply
            verdict = "right" if is_right_reply(reply, case) else "wrong"
            print(f"{len(replies)}/{len(cases)} {case.id}: {verdict}", file=sys.stderr)
            if options.save:
                with options.save.open("a") as file:
                    print(json.dumps(reply), file=file)
    report(cases, replies)
    report_differences(cases, replies, read_saved(options.compare))


if __name__ == "__main__":
    try:
        main()
    except ConnectionError as error:
        sys.exit(str(error))
