"""A real agent, on real weights that were trained for tools, with default settings."""

from argparse import Namespace

from tests.accuracy.agent import run


def test_an_agent_finishes_a_task_of_two_dependent_calls(granite_client):
    options = Namespace(url=f"{granite_client.server.url}/v1", model="granite", api_key=granite_client.key)
    result = run(options, thinking=False)
    assert (result.calls, result.is_right) == (["find_customer_id", "get_balance"], True)
