"""A banned string is taken back, whatever tokens spell it."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.api import ApiError, Sampling
from tabby_core.stepping.banned_strings import BannedStrings
from tabby_core.testing.engines import PlanController
from tests.core.stepping.toy import VOCAB_SIZE, Bench, greedy, logits_after, text

# Few spellings, so that phrases are common. The last two are the halves of "É".
PIECES = [[b"a", b"B", b"ab", b" ", b"c", b"", b"x", b"\xc3", b"\x89"][index % 9] for index in range(VOCAB_SIZE)]
NUMBERS = [b"<%d>" % index for index in range(VOCAB_SIZE)]
PROMPT = text(1, 40)
each_kind = pytest.mark.parametrize("rewinds", [True, False], ids=["rewinds", "recurrent"])


def run(phrases, count=12, pieces=NUMBERS, bench=None, **fields):
    sampling = Sampling(temperature=0, banned_strings=tuple(phrases))
    return (bench or Bench()).run(PROMPT, count, sampling=sampling, token_bytes=pieces, **fields)


@each_kind
@pytest.mark.parametrize(("start", "length"), [(0, 1), (0, 3), (4, 1), (4, 4), (9, 3)])
def test_the_reply_goes_back_to_where_the_phrase_began_and_takes_the_second_choice(rewinds, start, length):
    free = greedy(PROMPT, 12)
    phrase = b"".join(NUMBERS[token] for token in free[start : start + length]).decode()
    head = [*free[:start], int(logits_after(array("i", PROMPT + free[:start])).argsort()[-2])]
    output = run([phrase], bench=Bench(rewinds=rewinds), logprobs=0)
    assert output.token_ids == head + greedy(PROMPT + head, 11 - start)
    assert [entry.token_id for chunk in output.chunks for entry in chunk.logprobs] == output.token_ids


@each_kind
@given(phrases=st.lists(st.text("abc é", min_size=1, max_size=4), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_no_phrase_appears_in_any_case_and_a_neighbour_is_not_disturbed(rewinds, phrases, seed):
    bench = Bench(rewinds=rewinds)
    neighbour = bench.add(text(2, 9), 30)
    sampling = Sampling(seed=seed, banned_strings=tuple(phrase.upper() for phrase in phrases))
    output = bench.run(PROMPT, 60, sampling=sampling, token_bytes=PIECES)
    written = b"".join(PIECES[token] for token in output.token_ids).decode(errors="replace").lower()
    assert (len(output.token_ids), [phrase for phrase in phrases if phrase in written]) == (60, [])
    assert neighbour.token_ids == greedy(text(2, 9), 30)


def test_the_start_of_a_phrase_is_sent_when_the_reply_ends_there():
    free = greedy(PROMPT, 6)
    phrase = f"<{free[3]}><{free[4]}> and more"
    assert run([phrase], 5).token_ids == free[:5]
    assert run([phrase], stop_token_ids=frozenset({free[5]})).token_ids == free[:5]


def test_a_grammar_follows_the_way_back_and_a_forced_start_is_kept():
    first, second = logits_after(array("i", [*PROMPT, 7, 8])).argsort()[:-3:-1].tolist()
    controller = PlanController([[7], [8], [first, second]], forces=True)
    output = run([f"<7><8><{first}>"], 3, controller=controller)
    assert output.token_ids == controller.accepted == [7, 8, second]


def test_a_grammar_that_forces_a_phrase_is_a_400():
    output = run(["<7><8>"], controller=PlanController([[7], [8]], forces=True))
    assert (output.end.status, output.end.param, 8 in output.token_ids) == (400, "banned_strings", False)


def test_the_tries_in_one_place_and_the_length_of_a_phrase_are_bounded():
    bans = BannedStrings(["a"], [b"a"] * 300)
    with pytest.raises(ApiError, match="no way to go on"):
        [bans.add(token) for token in range(300)]
    with pytest.raises(ApiError, match="at most 256 characters"):
        BannedStrings(["a" * 257], PIECES)


@pytest.mark.parametrize("forces", [True, False])
def test_a_grammar_that_needs_a_banned_token_is_a_400_but_may_end_the_reply(forces):
    def end_of(plan):
        controller, sampling = PlanController(plan, forces=forces), Sampling(banned_tokens=(8, 9))
        return Bench().run(PROMPT, 5, sampling=sampling, controller=controller, stop_token_ids=frozenset({9})).end

    assert (end_of([[7], [8]]).param, end_of([[7], [9]]).reason) == ("banned_tokens", "stop")
