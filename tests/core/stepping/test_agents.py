"""Agents' conversations on the step loop: what survives a restart, another agent and a rewritten past."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.stepping.state_files import read_tokens
from tabby_core.stepping.stores import ram
from tests.core.stepping.toy import Bench, greedy, text

BOTH = pytest.mark.parametrize("rewinds", [True, False])
SHARING = pytest.mark.parametrize("shares_copies", [True, False])
PREAMBLE = text(1, 400)
HEADER = [7, 7, 7]  # opens the model's turn


def ask(bench, prompt, **fields):
    """Return the reply and how many tokens were read for it."""
    output = bench.run(prompt, 6, **fields)
    assert output.token_ids == greedy(prompt, 6)
    return output.token_ids, len(prompt) - output.cached_tokens


@BOTH
def test_only_the_preamble_is_stored_and_it_serves_only_its_scope_after_a_restart(tmp_path, rewinds):
    def start():
        return Bench(disk=tmp_path, keeps_all=False, rewinds=rewinds, context=900, cache=900)

    bench = start()
    for seed in (2, 3, 4):  # each evicts the one before
        ask(bench, PREAMBLE + text(seed, 300), preamble_length=400, cache_scope="ann")
    bench.scheduler.cache.save_idle()
    assert [list(read_tokens(file)) for file in tmp_path.rglob("*.state")] == [PREAMBLE]
    assert ask(start(), PREAMBLE + text(5, 300), preamble_length=400, cache_scope="ann")[1] == 300
    assert ask(start(), PREAMBLE + text(5, 300), preamble_length=400, cache_scope="bob")[1] == 700


@BOTH
@SHARING
@pytest.mark.parametrize(("ram_bytes", "is_kept"), [(10**6, True), (0, False), (300, False)])
def test_two_agents_that_do_not_fit_together_keep_their_conversations(rewinds, shares_copies, ram_bytes, is_kept):
    bench = Bench(rewinds=rewinds, shares_copies=shares_copies, context=1500, cache=1500, ram_bytes=ram_bytes)
    prompts, read = [text(1, 1200), text(2, 1200)], []
    for turn in range(8):
        reply, count = ask(bench, prompts[turn % 2])
        prompts[turn % 2] += reply + text(10 + turn, 30)
        read.append(count)
    assert (max(read[2:]) < 110) == is_kept, read  # under 64 new tokens are not stored again


def test_the_states_in_ram_take_only_a_share_of_the_free_memory(monkeypatch):
    bench = Bench(context=700, cache=700, ram_bytes=10**6)
    monkeypatch.setattr(ram, "free_memory", lambda: 6000 - sum(map(len, bench.runner._held.values())))
    for seed in range(1, 9):
        ask(bench, text(seed, 600))
    assert 600 < sum(map(len, bench.runner._held.values())) <= 1500
    assert (ask(bench, text(7, 600))[1], ask(bench, text(1, 600))[1]) == (1, 600)


def test_a_state_in_ram_serves_only_its_scope():
    bench = Bench(context=700, cache=700, ram_bytes=10**6)
    for seed, scope in ((1, "ann"), (2, "ann")):
        ask(bench, text(seed, 600), cache_scope=scope)
    assert ask(bench, text(1, 600), cache_scope="bob")[1] == 600
    assert ask(bench, text(1, 600), cache_scope="ann")[1] == 1


@pytest.mark.parametrize("method", ["save", "restore"])
def test_a_state_that_cannot_be_copied_is_computed_again(monkeypatch, method):
    bench = Bench(context=700, cache=700, ram_bytes=10**6)
    monkeypatch.setattr(bench.runner, method, lambda *_: 1 / 0)
    assert [ask(bench, text(seed, 650))[1] for seed in (1, 2, 1)] == [650, 650, 650]


@BOTH
def test_earlier_turns_of_a_running_conversation_are_not_copied_to_ram(rewinds):
    bench, prompt = (
        Bench(rewinds=rewinds, shares_copies=True, context=3000, cache=6000, ram_bytes=10**6),
        text(1, 600),
    )
    for turn in range(30):
        ask(bench, prompt + HEADER)
        prompt += text(10 + turn, 40)  # the template prints the reply otherwise than the model wrote it
    assert bench.runner._held == {}


@SHARING
def test_a_model_that_cannot_rewind_goes_back_to_the_tools_and_to_the_users_turn(shares_copies):
    bench = Bench(rewinds=False, shares_copies=shares_copies, context=3000, cache=12000)
    turn = PREAMBLE + text(2, 50) + text(3, 100)
    marks, prompt = {"preamble_length": 400, "turn_edges": (450, 550)}, list(turn)
    for step in range(30):  # more calls than there are slots
        reply, count = ask(bench, prompt + HEADER, **marks)
        assert not step or count <= 50
        prompt += reply + text(10 + step, 30)
    assert ask(bench, turn + text(60, 200), preamble_length=400)[1] <= 208  # the reasoning since that turn is dropped
    assert ask(bench, turn[:450] + text(61, 100), preamble_length=400)[1] == 100  # the user edits the message
    assert ask(bench, PREAMBLE + text(62, 100), preamble_length=400)[1] == 100  # another conversation


@given(
    st.booleans(),
    st.booleans(),
    st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(20, 600), st.integers(4, 6)), min_size=1, max_size=3)),
)
def test_no_mix_of_prompts_changes_a_reply(rewinds, shares_copies, rounds):
    bench = Bench(rewinds=rewinds, shares_copies=shares_copies, context=700, cache=900, chunk=256, ram_bytes=2000)
    for jobs in rounds[:6]:
        prompts = [text(seed, length) + text(ending, 40) for seed, length, ending in jobs]
        outputs = [bench.add(one, 3, preamble_length=len(one) // 2, turn_edges=(len(one) - 40,)) for one in prompts]
        bench.finish()
        assert [output.token_ids for output in outputs] == [greedy(prompt, 3) for prompt in prompts]
