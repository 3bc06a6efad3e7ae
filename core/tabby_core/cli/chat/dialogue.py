"""The state of a chat in the terminal, and the sending of one message."""

from contextlib import aclosing
from dataclasses import dataclass, field

from tabby_core.api import ApiError, Content, Event, Message, Reasoning, Reply
from tabby_core.cli.chat.display import Display
from tabby_core.cli.chat.speakers import Speaker

CONTEXT_IS_FULL = "context_length_exceeded"  # the code of the error

_SHARE_FOR_PROMPT = 0.75  # past this share of the context, old turns are forgotten so that the reply has room


@dataclass
class Dialogue:
    """The turns so far, each a user's message with its reply. It forgets the oldest when the context is full."""

    model: Speaker
    display: Display
    system: str
    thinking: bool | None = None
    last_question: Message | None = None
    _turns: list[tuple[Message, Message]] = field(default_factory=list)

    def clear(self) -> None:
        self._turns = []
        self.last_question = None

    async def ask(self, question: str) -> str:
        self.last_question = Message("user", question)
        return await self.answer(self.last_question)

    async def answer(self, question: Message) -> str:
        """Answer with the latest turns that fit. If this very message has a reply already, the new one replaces it."""
        turns = [(asked, reply) for asked, reply in self._turns if asked is not question]
        for forgotten in range(len(turns)):
            kept = turns[forgotten:]
            if await self._leaves_room(self._messages(question, kept)):
                try:
                    return await self._reply(question, kept, forgotten)
                except ApiError as error:  # without a tokenizer, only the engine can tell
                    if error.code != CONTEXT_IS_FULL:
                        raise
        return await self._reply(question, [], forgotten=len(turns))

    async def _reply(self, question: Message, kept: list[tuple[Message, Message]], forgotten: int) -> str:
        """Show the reply that follows the `kept` turns. The history changes only if it has some answer, even a part."""
        events: list[Event] = []
        try:
            async with aclosing(self.model.reply(self._messages(question, kept), self.thinking)) as stream:
                async for event in stream:
                    if forgotten and not events:  # only the first event shows that the prompt has fitted
                        subject = "the oldest turn is" if forgotten == 1 else f"the {forgotten} oldest turns are"
                        self.display.note(f"The context is full, so {subject} forgotten.")
                    events.append(event)
                    if isinstance(event, Content | Reasoning):
                        self.display.show(event)
        finally:
            self.display.end_part()
            reply = Reply.of(events)
            if reply.content:
                self._turns = [*kept, (question, Message("assistant", reply.content, reply.reasoning))]
        if reply.finish.reason == "length":
            usage = reply.finish.usage
            context = self.model.context_length
            is_full = context and usage.prompt_tokens + usage.completion_tokens >= context
            cause = f"the context of {context} tokens is full (--context-length)" if is_full else "it is at max_tokens"
            self.display.note(f"The reply was cut off, as {cause}.")
        return reply.content

    async def _leaves_room(self, messages: list[Message]) -> bool:
        context = self.model.context_length
        return not context or (await self.model.count(messages, self.thinking) or 0) <= _SHARE_FOR_PROMPT * context

    def _messages(self, question: Message, turns: list[tuple[Message, Message]]) -> list[Message]:
        system = [Message("system", self.system)] if self.system else []
        return [*system, *(message for turn in turns for message in turn), question]
