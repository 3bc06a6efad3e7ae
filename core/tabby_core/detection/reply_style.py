"""Decides how a model's replies are parsed: its tool format and its reasoning extractor.

Both are detected from the chat template and the tokenizer, unless the model's settings name them.
"""

from dataclasses import dataclass

from tabby_core.api import ModelFacts, ModelText, ReasoningExtractor, ToolFormat
from tabby_core.config.settings import FolderSettings
from tabby_core.detection.derive.atoms import TAG, slashed
from tabby_core.detection.derive.specimens import Specimens
from tabby_core.detection.format_choice import AUTO, choose_format
from tabby_core.detection.ranking import Candidate, is_native
from tabby_core.plugins.loading import Plugins
from tabby_core.prompt import probe as sample
from tabby_core.prompt.probe import Probe
from tabby_core.syntax.tags import THINK, TagPair


@dataclass(frozen=True)
class ReplyStyle:
    """The tool format and the reasoning extractor of one chat template, with the evidence for them."""

    detected: ToolFormat | None  # the format that was detected, derived or configured
    format: ToolFormat | None  # the format in use: `detected`, or the fallback that the server teaches the model
    native: bool  # the template prints calls in that format
    defines_tools: bool  # the template lists a request's tools in the prompt
    extractor: ReasoningExtractor | None
    template_reasons: bool  # the template supports reasoning; tags in the tokenizer alone do not count
    reasons: bool  # the template or the config says that the model reasons
    evidence: tuple[str, ...]
    runner_up: Candidate | None
    unmatched: bool  # the template supports tools, but no format matches it and none could be derived
    is_derived: bool  # the format comes from the template, and from no plugin
    misprints: bool  # the template asks the model for one syntax, but prints past calls in another
    unread_probe: str  # with `unmatched`, a call that the template printed
    left_out: str  # with `unmatched`, the end of a message that names the formats' plugins which are not loaded

    @property
    def tags(self) -> tuple[str, str] | None:
        return (self.extractor.opener, self.extractor.closer) if self.extractor else None

    def summary(self) -> str:
        name = self.format.name if self.format else "none"
        calls = "derived from the template" if self.is_derived else name
        taught = " (the fallback, taught in the system prompt)" if self.format and not self.detected else ""
        reasoning = " ".join(self.tags).strip() if self.tags and self.reasons else "none"
        if self.format and self.format.messages:
            reasoning = "in messages"
        return f"tool format {calls}{taught}, reasoning {reasoning}"


def find_style(
    plugins: Plugins, facts: ModelFacts, probe: Probe | None, settings: FolderSettings, formats: list[ToolFormat]
) -> ReplyStyle:
    """Choose the format first and then the extractor, because a format may name its family's reasoning tags."""
    specimens = Specimens(probe, facts) if probe else None
    choice = choose_format(plugins, facts, specimens, settings.tool_format, formats)
    detected = choice.format
    defines_tools = probe is not None and probe.lists_tools()
    prints_calls = bool(specimens and specimens.prints_calls)
    knows_tools = defines_tools or prints_calls
    format_ = detected
    # A template that knows nothing of tools gets the fallback format, which the system prompt then teaches.
    if detected is None and choice.is_automatic and not knows_tools:
        format_ = next((other for other in plugins.formats.values() if other.fallback), None)
    is_native_format = bool(format_ and specimens and is_native(format_, specimens))

    text = _model_text(plugins, facts, specimens, detected)
    messages = format_.messages if format_ else None
    # A series of messages marks reasoning in its headers.
    extractor = None if messages else _choose_extractor(plugins, text, settings)
    # If the template puts the closer right after the user's words, there it does not mean that reasoning is over.
    if isinstance(extractor, TagPair) and specimens and specimens.prompt_end.lstrip().startswith(extractor.closer):
        extractor = TagPair(extractor.opener, extractor.closer, closes_any_turn=True)
    is_custom_extractor = extractor is not None and not isinstance(extractor, TagPair)
    opener = extractor.opener if extractor else ""
    if messages:
        opener = messages.reasoning.strip()
    template_reasons = bool(opener) and (is_custom_extractor or opener in text.template)
    reasoning_settings = (settings.reasoning_extractor, settings.reasoning_start_token, settings.reasoning_end_token)
    is_configured = settings.reasoning is True or any(value.lower() != AUTO for value in reasoning_settings)
    reasons = template_reasons or (is_configured and extractor is not None)

    evidence = [f"{detected.name}: {choice.evidence}" if detected else choice.evidence]
    if format_ and not detected:
        evidence.append(f"{format_.name}: the fallback for a template that defines no tools")
    if extractor:
        evidence.append(f"reasoning: {_reasoning_evidence(extractor, text, reasons=reasons)}")
    unmatched = format_ is None and choice.is_automatic and knows_tools
    losers = (one for one in choice.candidates if not detected or one.format.name != detected.name)
    return ReplyStyle(
        detected=detected,
        format=format_,
        native=is_native_format,
        defines_tools=defines_tools,
        extractor=extractor,
        template_reasons=template_reasons,
        reasons=reasons,
        evidence=tuple(evidence),
        runner_up=next(losers, None),
        unmatched=unmatched,
        is_derived=choice.is_derived,
        misprints=bool(detected) and choice.is_automatic and prints_calls and not is_native_format,
        unread_probe=choice.unread_probe,
        left_out=plugins.left_out_note("tabby_tool_formats") if unmatched else "",
    )


def _model_text(
    plugins: Plugins, facts: ModelFacts, specimens: Specimens | None, detected: ToolFormat | None
) -> ModelText:
    """Collect the text that extractors search for tags. It has prompts too, as a template may build tags from parts."""
    texts = []
    template_tags = specimens.framing.reasoning if specimens else None  # those that the model's files show
    detected_tags = detected.reasoning if detected else None
    if specimens:
        probe = specimens.probe
        source = probe.template.source
        past_turn = (sample.QUESTION, sample.ANSWER | {"reasoning_content": "Qthought"})
        texts = [source, probe.render(sample.QUESTION), probe.render(*past_turn, prompting=False)]
        if detected_tags:
            opener, closer = detected_tags
            # A template may name only the first token of an opening tag, such as Gemma's <|channel>thought.
            first_token = TAG.search(opener)
            if closer in source and first_token and first_token.group() in source:
                texts.append(opener)
    likely_tags = [detected_tags or template_tags or THINK]
    if template_tags:
        texts += template_tags
        likely_tags.append(template_tags)
    likely_tags += [format_.reasoning for format_ in plugins.formats.values() if format_.reasoning]
    return ModelText(
        template="".join(texts),
        added_tokens=facts.added_tokens,
        architecture=facts.architecture,
        likely_tags=tuple(dict.fromkeys(likely_tags)),
    )


def _reasoning_evidence(extractor: ReasoningExtractor, text: ModelText, *, reasons: bool) -> str:
    if not isinstance(extractor, TagPair):
        return f"the extractor '{extractor.name}'"
    if extractor.opener in text.template:
        return f"{extractor.opener} is in the template"
    if reasons:
        return f"{extractor.opener} was set"
    return f"none in the template; {extractor.opener} is only in the tokenizer, and is parsed if the model writes it"


def _choose_extractor(plugins: Plugins, text: ModelText, settings: FolderSettings) -> ReasoningExtractor | None:
    """Prefer a custom extractor that the settings name, then the tags that they give, and then a detected one."""
    is_automatic = settings.reasoning_extractor.lower() == AUTO
    named = None if is_automatic else plugins.extractor(settings.reasoning_extractor)
    if settings.reasoning is False:
        return None
    if named and not isinstance(named, TagPair):
        return named.for_model(text)
    configured = (settings.reasoning_start_token, settings.reasoning_end_token)
    start, end = ("" if tag.lower() == AUTO else tag for tag in configured)
    usual = TagPair().for_model(text)
    if start or end:
        opener = start or usual.opener
        known_closer = dict(text.likely_tags).get(start)
        slashed_opener, _ = slashed(opener)
        return TagPair(opener, end or known_closer or slashed_opener)
    chosen = named or next((extractor for extractor in plugins.extractors.values() if extractor.detect(text)), None)
    if chosen:
        return chosen.for_model(text)
    return usual if settings.reasoning is True else None
