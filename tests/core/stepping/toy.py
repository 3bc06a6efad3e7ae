"""A model whose next token is a hash of all that its slot holds, so that any slip in the cache changes the output."""

import zlib
from array import array

import numpy as np

from tabby_core.api import Chunk, Job, Sampling
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import PrefixCache
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.scheduler import Scheduler
from tabby_core.stepping.settings import Sizes
from tabby_core.stepping.stores.disk import DiskCache
from tabby_core.stepping.stores.ram import RamCache

VOCAB_SIZE = 100
POISON = VOCAB_SIZE - 1  # a pass that holds it raises; the model never writes it
GREEDY = Sampling(temperature=0)


def logits_after(tokens):
    logits = np.random.default_rng(zlib.crc32(array("i", tokens))).standard_normal(VOCAB_SIZE, np.float32)
    logits[POISON] = -np.inf
    return logits


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


class ToyRunner(Runner):
    """Notes each breach of what `Runner` promises: to raise would only make the scheduler recover."""

    vocab_size = VOCAB_SIZE
    device = "cpu"
    can_save, state_key = True, "toy"

    def __init__(
        self, *, rewinds=True, shares_copies=False, context=400, cache=1000, chunk=32, batch=4, rows=1, undoable=None
    ):
        self.max_logit_rows, self.max_undoable_feed = rows, undoable
        self._drafted = {}  # where each slot's draft began in the last pass
        self._can_undo = False
        self.sizes = Sizes(context=context, cache=cache, chunk=chunk, batch=batch)
        self.rewinds = rewinds
        self.shares_copies = shares_copies
        self.slots = [[] for _ in range(self.sizes.slots)]  # of one-token lists, whose identity is their memory
        self.passes = []
        self.breaches = []
        self.closed = False

    @property
    def tokens_computed(self):
        return sum(len(feed.tokens) for feeds in self.passes for feed in feeds)

    @property
    def held(self):
        return len({id(cell) for slot in self.slots for cell in slot})

    def forward(self, feeds):
        self.passes.append(feeds)
        self._expect(sum(len(feed.tokens) for feed in feeds) <= self.sizes.chunk + self.sizes.batch, "pass too large")
        for feed in feeds:
            self._expect(feed.position == len(self.slots[feed.slot]), "wrong position")
            self._expect(feed.tokens, "empty feed")
            self.slots[feed.slot] += [[token] for token in feed.tokens]
        self._expect(self.held <= self.sizes.cache, "cache overflows")
        if any(POISON in feed.tokens for feed in feeds):
            raise MemoryError("poisoned")
        self._expect(sum(feed.logit_rows - 1 for feed in feeds) < self.max_logit_rows, "too many rows")
        self._drafted = {feed.slot: len(self.slots[feed.slot]) - feed.logit_rows + 1 for feed in feeds}
        lengths = {len(feed.tokens) for feed in feeds}
        self._can_undo = self.max_undoable_feed is None or (
            len(lengths) == 1 and max(lengths) <= self.max_undoable_feed
        )
        return [
            logits_after(token for (token,) in self.slots[feed.slot][:end])
            for feed in feeds
            if feed.wants_logits
            for end in range(self._drafted[feed.slot], len(self.slots[feed.slot]) + 1)
        ]

    def save(self, slot):
        return bytes(token for (token,) in self.slots[slot])

    def restore(self, slot, state):
        self._expect(not self.slots[slot], "restored over a slot")
        self.slots[slot] = [[token] for token in state]
        self._expect(self.held <= self.sizes.cache, "restore overflows")

    def truncate(self, slot, length):
        is_undo = self._can_undo and length >= self._drafted.get(slot, 10**9)
        self._expect(self.rewinds or length == 0 or is_undo, "rewound")
        del self.slots[slot][length:]

    def copy(self, source, target, length):
        self._expect(not self.slots[target], "copied over a slot")
        self._expect(self.rewinds or length == len(self.slots[source]), "copied a part")
        self.slots[target] = [cell if self.shares_copies else cell.copy() for cell in self.slots[source][:length]]
        self._expect(self.held <= self.sizes.cache, "copy overflows")

    def close(self):
        self.closed = True

    def _expect(self, condition, breach):
        if not condition:
            self.breaches.append(breach)


class Recording:
    """Stands for an `Output` where there is no event loop."""

    def __init__(self):
        self.cancelled = False
        self.drafted_tokens = self.accepted_tokens = self.cached_tokens = 0
        self.chunks = []
        self.end = None

    def put(self, item):
        assert self.end is None
        if isinstance(item, Chunk):
            self.chunks.append(item)
        else:
            self.end = item

    @property
    def token_ids(self):
        return [token for chunk in self.chunks for token in chunk.token_ids]


class Bench:
    """A scheduler that the test steps."""

    def __init__(self, *, fast_forward=True, disk=None, disk_bytes=10**6, ram_bytes=0, keeps_all=True, **options):
        self.runner = ToyRunner(**options)
        disk = disk and DiskCache(self.runner, disk, disk_bytes, keeps_conversations=keeps_all)
        ram = RamCache(self.runner, ram_bytes) if ram_bytes else None
        self.scheduler = Scheduler(self.runner, PrefixCache(self.runner, disk, ram), [])
        self._fast_forward = fast_forward

    def add(self, prompt, max_tokens, sampling=GREEDY, **fields):
        job, output = Job(prompt=list(prompt), max_tokens=max_tokens, sampling=sampling, **fields), Recording()
        context = self.runner.sizes.context
        state = JobState(job, output, vocab_size=VOCAB_SIZE, context=context, fast_forward=self._fast_forward)
        self.scheduler.roster.waiting.append(state)
        return output

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()
            assert self.runner.breaches == []
            assert self.scheduler.cache.used == self.runner.held

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.roster.running and not self.scheduler.roster.waiting:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def run(self, prompt, max_tokens, **fields):
        output = self.add(prompt, max_tokens, **fields)
        self.finish()
        return output


def text(seed, length):
    """Prompts of one seed start alike, and those of different seeds differ from their first token."""
    return [seed, *np.random.default_rng(seed).integers(POISON, size=length - 1).tolist()]
