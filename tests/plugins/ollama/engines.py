"""A scripted backend that also takes every sampler, reads images, gives logprobs and embeds."""

from tabby_core.api import IMAGE_TYPES, Chunk, CountedList, Done, Engine, Sampling, TokenLogprob, hookimpl
from tabby_core.testing import ScriptedBackend


class Versatile(ScriptedBackend):
    def load(self, source, facts, settings, progress):
        engine = super().load(source, facts, settings, progress)
        engine.samplers = frozenset(Sampling.__struct_fields__)
        engine.media_types = IMAGE_TYPES if settings.vision is True else frozenset()
        engine.gives_logprobs, play = True, engine.submit

        async def submit(job, output):
            if job.logprobs is None:
                return await play(job, output)
            others = ((b"Yes", -0.25), (b"\xff", float("-inf")))[: job.logprobs]
            output.put(Chunk(text="Yes", logprobs=[TokenLogprob(b"Yes", -0.25, others)]))
            return output.put(Done("stop"))

        engine.submit = submit
        return engine


class Counting(ScriptedBackend):
    """Its vector for a text is the number of a's, of b's and of c's in it. Each character is a token."""

    name = "counting"

    def score(self, source, settings):
        return 0 if settings.task != "embed" else 1

    def load(self, source, facts, settings, progress):
        return _CountingEngine(facts.context_length)

    @hookimpl
    def tabby_backends(self):
        return [self]


class _CountingEngine(Engine):
    tasks = frozenset({"embed"})

    def __init__(self, context_length):
        self.context_length = context_length

    async def embed(self, inputs):
        read = [text[: self.context_length] for text in inputs]
        vectors = ([float(text.count(letter)) for letter in "abc"] for text in read)
        truncated = (index for index, text in enumerate(inputs) if text != read[index])
        return CountedList(vectors, sum(map(len, read)), truncated)

    async def submit(self, job, output):
        raise AssertionError("an embedding model got a job")

    async def close(self):
        pass
