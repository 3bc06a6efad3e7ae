"""Combines all that depends on a model's chat template: how prompts are built, and how replies are parsed."""

import re
from collections.abc import Collection

from msgspec import structs

from tabby_core.api import ApiError, Constraint, Conversation, Message, ModelFacts, Start
from tabby_core.detection.reply_style import find_style
from tabby_core.models.plan import ModelPlan
from tabby_core.plugins.loading import Plugins
from tabby_core.prompt import probe as sample
from tabby_core.prompt.answer_rules import describe_answer
from tabby_core.prompt.builder import PromptBuilder, Rendered
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.prompt.history import HistoryStyle
from tabby_core.prompt.past_calls import PastCalls
from tabby_core.prompt.probe import Probe
from tabby_core.prompt.template import ChatTemplate
from tabby_core.prompt.traits import REASONING_KEYS, Traits, add_reasoning
from tabby_core.prompt.variables import Variables
from tabby_core.syntax.literals import all_markers

_LOOKS_LIKE_TOKEN = re.compile(r"<[^\s<>\0]{1,40}>|\[/?[A-Z_]{2,30}\]")


class ChatSetup:
    """A model with one chat template: its prompt builder, its reply style and its sets of tokens. Requests share it."""

    def __init__(
        self,
        plugins: Plugins,
        plan: ModelPlan,
        facts: ModelFacts,
        sources: tuple[str | None, str | None],
        render_seconds: float,
    ) -> None:
        """`sources` are the template's text, and that of a separate template for requests without tools."""
        self.source, plain_source = sources
        self._settings = settings = plan.settings
        # A model from Ollama's store may come with a default system message.
        self._system_message = plan.location.found.system_message if plan.location.found else ""
        template = ChatTemplate(self.source, facts.named_tokens, render_seconds) if self.source else None
        plain_template = ChatTemplate(plain_source, facts.named_tokens, render_seconds) if plain_source else None
        self.probe = probe = Probe(template) if template else None
        self.style = style = find_style(plugins, facts, probe, settings, plan.formats)
        format_ = style.format
        added = facts.added_tokens

        format_markers = all_markers(format_) if format_ else []
        markers = "\0".join([*format_markers, *(style.tags or ())])  # no token can match across a \0
        self.marker_tokens = _tokens_in(added, markers)
        printed = ""
        if probe:
            printed = probe.render(sample.QUESTION, sample.CALLING, sample.RESULT, sample.ANSWER, sample.FOLLOW_UP)
            printed += probe.render(sample.QUESTION, sample.ANSWER, sample.FOLLOW_UP, tools=False)
        self.turn_tokens = _tokens_in(added, printed)
        self.special_tokens = {token for token, entry in added.items() if entry.special}
        source_tokens = _tokens_in(added, self.source or "")
        self.control_tokens = self.special_tokens | self.marker_tokens | self.turn_tokens | source_tokens

        tokens_by_id = {entry.id: token for token, entry in added.items()}
        self.stop_ids = self._find_stop_ids(facts, tokens_by_id)
        self.stop_tokens = tuple(tokens_by_id[id_] for id_ in self.stop_ids if id_ in tokens_by_id)
        parsed_tokens = self.marker_tokens | set(self.stop_tokens)
        # A remote engine must leave the kept tokens in its text, for the parser. The hidden ones are cut from replies.
        self.kept_tokens = tuple(sorted(parsed_tokens - {facts.named_tokens.get("eos_token")}))
        self.hidden_tokens = tuple(sorted(self.special_tokens - parsed_tokens))

        if not added:  # the model's files list no tokens, so whatever looks like one in the template's output counts
            with_system = probe.render(sample.say("system", "Qrules"), sample.QUESTION, tools=False) if probe else ""
            likely_tokens = _LOOKS_LIKE_TOKEN.findall("\0".join([printed, with_system, markers]))
            self.control_tokens = {*likely_tokens, *facts.named_tokens.values()}
        escaped = self.control_tokens if settings.escape_control_tokens else set()
        escaper = ControlTokenEscaper(escaped)
        self.past_calls = PastCalls(escaper)
        self._builder = None
        if probe:
            history_style = HistoryStyle(format_, style.native, style.tags, escaper, self.past_calls, style.misprints)
            forced_vars = {"enable_thinking": True} if settings.force_enable_thinking else {}
            forced_vars |= settings.template_vars_force
            effort_name = format_.effort_variable if format_ else "reasoning_effort"
            variables = Variables(probe, effort_name, settings.template_vars_default, forced_vars)
            # A client may write the start of the reply, and the format's markers in that text must stay tokens.
            prefix_escaper = ControlTokenEscaper(escaped - _tokens_in(escaped, markers))
            self._builder = PromptBuilder(probe, plain_template, history_style, variables, prefix_escaper)
        self.traits = self._builder.traits if self._builder else Traits()

    @property
    def ignores_messages(self) -> bool:
        """Whether the template leaves the user's text out. One that raises does not count, as requests report that."""
        question = Message("user", sample.QUESTION["content"])
        try:
            return question.content not in self.render(Conversation(messages=[question])).head
        except ApiError:
            return False

    def render(self, conversation: Conversation, constraint: Constraint | None = None) -> Rendered:
        """Return the prompt for a conversation. With `show_response_format`, it also describes the `constraint`."""
        if self._builder is None:
            message = "this model has no chat template: set prompt_template, or use /v1/completions"
            raise ApiError(message, param="messages")
        if conversation.thinks_by_default and not self.style.reasons:
            conversation = structs.replace(conversation, thinks_by_default=False)
        if self._system_message and not any(sent.role in ("system", "developer") for sent in conversation.messages):
            messages = [Message("system", self._system_message), *conversation.messages]
            conversation = structs.replace(conversation, messages=messages)
        shown = constraint if self._settings.show_response_format else None
        return self._builder.build(conversation, describe_answer(shown) if shown else "")

    def start(self, rendered: Rendered) -> Start:
        """Return whether the reasoning is open, closed or still undecided where the reply to this prompt begins."""
        extractor = self.style.extractor
        if extractor is None or rendered.answering:
            return "closed"
        if self._settings.start_in_reasoning == "auto":
            return extractor.start(rendered.head)
        return "open" if self._settings.start_in_reasoning in (True, "always") else "undecided"

    def _find_stop_ids(self, facts: ModelFacts, tokens_by_id: dict[int, str]) -> tuple[int, ...]:
        """Return the ids that end the model's turn, from its tool format, its files and its template."""
        added = facts.added_tokens
        usual_stops = self.style.format.stop_tokens if self.style.format else ()
        candidates = [added[token].id for token in usual_stops if token in added]
        candidates += facts.stop_token_ids
        end_of_turn = _end_of_turn(self.probe, self.turn_tokens - self.marker_tokens) if self.probe else ""
        if end_of_turn:  # the files of a tuned model may list only its base model's token
            candidates.append(added[end_of_turn].id)
        stop_ids = tuple(id_ for id_ in dict.fromkeys(candidates) if tokens_by_id.get(id_) not in self.marker_tokens)
        if candidates and not stop_ids:
            # Every stop token is also a marker. A grammar needs one to end with, so any unused token serves.
            unused = sorted(self.special_tokens - self.marker_tokens - self.turn_tokens)
            return tuple(added[token].id for token in unused[:1])
        return stop_ids


def _end_of_turn(probe: Probe, tokens: Collection[str]) -> str:
    """Return the first of `tokens` that the template prints after an answer, such as <|im_end|>, or the empty text."""
    answer = sample.ANSWER["content"]
    prompt = probe.render(sample.QUESTION, sample.ANSWER, sample.FOLLOW_UP, tools=False)
    after_answer = _text_between(prompt, answer, sample.FOLLOW_UP["content"])
    printed = [token for token in tokens if token in after_answer]
    first = min(printed, key=lambda token: (after_answer.index(token), -len(token)), default="")  # the longest in a tie
    for key in REASONING_KEYS:  # templates read a past turn's reasoning from different fields
        turn = probe.render(sample.QUESTION, add_reasoning(sample.ANSWER, key, "Qthought"), prompting=False)
        if first in _text_between(turn, "Qthought", answer):  # stopping at it would lose the answer
            return ""
    return first


def _text_between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _tokens_in(added: Collection[str], text: str) -> set[str]:
    """Return the added tokens in this text. Skip words, whitespace and very short tokens, which control nothing."""
    return {token for token in added if token in text and re.search(r"[^\w\s▁]", token) and len(token) > 2}
