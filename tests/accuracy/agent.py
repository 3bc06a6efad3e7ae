"""Runs a pydantic-ai agent against a server, on a task that needs two dependent calls.

nox -s agent -- http://127.0.0.1:5000/v1 --api-key KEY

It fails unless the agent finishes, with thinking off and on, and each later turn finds the one before it in the cache.
"""

import argparse
import sys
from itertools import pairwise
from typing import NamedTuple

from pydantic_ai import Agent, ModelResponse
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

TASK = "What is the account balance of the customer Ada Quill? Look up her id first."
CUSTOMER_ID, BALANCE = "C-7319", "482"


def find_customer_id(name: str) -> str:
    """Find a customer's id by their name."""
    return CUSTOMER_ID if "ada" in name.lower() else "There is no such customer."


def get_balance(customer_id: str) -> str:
    """Get the account balance for a customer id."""
    return f"{BALANCE} euros" if customer_id == CUSTOMER_ID else "There is no such id. Use find_customer_id."


class Run(NamedTuple):
    calls: list[str]
    is_right: bool
    hits_cache: bool
    has_reasoning: bool


def run(options, *, thinking):
    model = OpenAIChatModel(options.model, provider=OpenAIProvider(base_url=options.url, api_key=options.api_key))
    # With parallel calls, a small model guesses the id in place of waiting for it.
    settings = {
        "temperature": 0,
        "timeout": 3600,
        "parallel_tool_calls": False,
        "extra_body": {"enable_thinking": thinking},
    }
    result = Agent(model, tools=[find_customer_id, get_balance], model_settings=settings).run_sync(TASK)
    turns = [message for message in result.all_messages() if isinstance(message, ModelResponse)]
    print(f"Thinking {'on' if thinking else 'off'}:")
    for turn in turns:
        usage, calls = turn.usage, [(call.tool_name, call.args) for call in turn.tool_calls]
        print(f"  prompt {usage.input_tokens} ({usage.cache_read_tokens} cached), output {usage.output_tokens} {calls}")
    print(f"  {result.output!r}", flush=True)
    # After a call, the cache must hold the reply too. A client may drop any other reply, and its header with it.
    hits_cache = all(
        later.usage.cache_read_tokens
        >= turn.usage.input_tokens + (turn.usage.output_tokens - 2 if turn.tool_calls else -4)
        for turn, later in pairwise(turns)
    )
    calls = [call.tool_name for turn in turns for call in turn.tool_calls]
    return Run(calls, BALANCE in result.output, hits_cache, any(turn.thinking for turn in turns))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's address, with /v1")
    parser.add_argument("--model", default="local")
    parser.add_argument("--api-key", default="none")
    options = parser.parse_args()
    runs = {thinking: run(options, thinking=thinking) for thinking in (False, True)}
    passed = [one.is_right and one.hits_cache and one.has_reasoning == thinking for thinking, one in runs.items()]
    sys.exit(0 if all(passed) else "The agent did not finish, missed the cache, or ignored the thinking switch.")


if __name__ == "__main__":
    main()
