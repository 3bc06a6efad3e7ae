"""The fill-in-the-middle prompt layout of each family of code models, and its detection from a model's tokens.

A layout is a template with fields such as `{prefix}` and `{suffix}`. The template's own text is trusted, so its markers
are encoded as control tokens. The code that fills the fields is always encoded as ordinary text.
"""

import re

import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, GenerationRequest, ModelInfo, Span

_MARKER = re.compile(r"▁?<[^<>\s]+>|\[[A-Z_]+\]")
_SPACED_MARKER = re.compile(r" ?(<[^<>\s]+>)")


class MultiFileLayout(Struct, frozen=True):
    """The templates of a model that was trained on several files of a repository in one prompt."""

    header: str
    other_file: str
    this_file: str  # replaces `PromptLayout.template` for the file that is being edited


class PromptLayout(Struct, frozen=True):
    """How a model expects the code before and after the cursor, and optionally other files, in its prompt."""

    template: str
    multi_file: MultiFileLayout | None = None
    turn_marker: str = ""  # if set, the layout is a turn of a chat, and the model's chat template must have this

    @property
    def takes_suffix(self) -> bool:
        return "{suffix}" in self.template


_QWEN = "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
_GRANITE_USER = "<|start_of_role|>user<|end_of_role|>"
_GRANITE_ANSWER = "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
_STARCODER = "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"

# A model gets the first layout whose markers are all among its added tokens.
_LAYOUTS = (
    # Qwen2.5-Coder and Qwen3-Coder
    PromptLayout(
        _QWEN,
        MultiFileLayout("<|repo_name|>{repository}\n", "<|file_sep|>{path}\n{body}\n", "<|file_sep|>{path}\n" + _QWEN),
    ),
    # Granite 4, which was tuned to fill in the code of a user's turn
    PromptLayout(
        _GRANITE_USER + _QWEN + _GRANITE_ANSWER,
        MultiFileLayout(
            _GRANITE_USER, "<|filename|>{path}\n{body}\n", "<|filename|>{path}\n" + _QWEN + _GRANITE_ANSWER
        ),
        turn_marker="<|start_of_role|>",
    ),
    # CodeGemma
    PromptLayout(
        _QWEN, MultiFileLayout(header="", other_file="{path}\n{body}\n<|file_separator|>", this_file="{path}\n" + _QWEN)
    ),
    PromptLayout(_QWEN),
    # StarCoder2
    PromptLayout(
        _STARCODER,
        MultiFileLayout(
            "<repo_name>{repository}",
            "<file_sep>{path}\n{body}\n",
            "<file_sep><fim_prefix>{path}\n{prefix}<fim_suffix>{suffix}<fim_middle>",
        ),
    ),
    PromptLayout(_STARCODER),  # StarCoder, CodeQwen1.5 and Granite Code
    PromptLayout("<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"),  # DeepSeek-Coder
    PromptLayout("<PRE> {prefix} <SUF>{suffix} <MID>"),  # CodeLlama
    PromptLayout("[SUFFIX]{suffix}[PREFIX]{prefix}"),  # Codestral
    PromptLayout("<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>"),  # GLM-4.5
    PromptLayout("<[fim-suffix]>{suffix}<[fim-prefix]>{prefix}<[fim-middle]>"),  # Seed-Coder
)
_PREFIX_ONLY = PromptLayout("{prefix}")

# These tokens end a completion even if the model's config does not list them, as a config for chat may not.
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>", "<eos>"),
    *("<fim_pad>", "<file_sep>", "<repo_name>", "<｜end▁of▁sentence｜>", "<|EOT|>", "<EOT>", "[MIDDLE]"),
    *("<|filename|>", "<|reponame|>"),
)


class _TabbyJson(Struct):
    prompt_template: str | None = None

    def __post_init__(self) -> None:
        check_template(self.prompt_template)


def check_template(template: str | None) -> None:
    if template is not None and (template.count("{prefix}") != 1 or template.count("{suffix}") > 1):
        raise ValueError("prompt_template must hold {prefix} once, and {suffix} at most once")


def layout_of(model: ModelInfo, configured_template: str | None) -> PromptLayout:
    """Return a model's layout: the configured template, else the one in its tabby.json, else the detected one."""
    detected = next((layout for layout in _LAYOUTS if _knows_markers(model, layout)), _PREFIX_ONLY)
    template = configured_template or _folder_template(model) or detected.template
    return PromptLayout(_respelled(model, template), detected.multi_file if template == detected.template else None)


def with_stop_tokens(request: GenerationRequest, model: ModelInfo, layout: PromptLayout) -> GenerationRequest:
    """Return the request, made to stop at the layout's markers and at `_ENDINGS`, as far as the model knows them."""
    spellings = (_spelling(model, marker) for marker in (*_MARKER.findall(layout.template), *_ENDINGS))
    tokens = list(dict.fromkeys(filter(None, spellings)))
    return msgspec.structs.replace(
        request,
        # A remote engine sends text, in which SentencePiece's ▁ appears as a space.
        stop=(*request.stop, *(token.replace("▁<", " <") for token in tokens)),
        stop_token_ids=(*request.stop_token_ids, *(model.added_tokens[token].id for token in tokens)),
    )


def may_have_markers(text: str) -> bool:
    return _MARKER.search(text) is not None


def has_markers(text: str, model: ModelInfo, layout: PromptLayout) -> bool:
    """Return whether a prompt has all the layout's markers for filling in. Those of a chat turn do not count."""
    markers = [marker for marker in _MARKER.findall(layout.template) if marker not in (model.template or "")]
    return layout.takes_suffix and bool(markers) and all(marker.lstrip("▁") in text for marker in markers)


def fill(template: str, **fields: str) -> list[Span]:
    """Return the template with its fields filled in. Only the spans of the template's own text are trusted."""
    any_field = r"\{(" + "|".join(fields) + r")\}"  # any other text in braces stays as it is
    parts = re.split(any_field, template)  # the template's own text and the fields' names, in turn
    spans = (Span(fields[part]) if index % 2 else Span(part, trusted=True) for index, part in enumerate(parts))
    return [span for span in spans if span.text]


def escape_markers(model: ModelInfo, spans: list[Span]) -> list[Span]:
    """Put a zero-width space inside each marker in the user's code, which an engine that gets text would obey."""
    if model.has_tokenizer:  # the engine gets token ids
        return spans

    def escape(match: re.Match[str]) -> str:
        marker = match[0]
        return marker[:-1] + "\N{ZERO WIDTH SPACE}" + marker[-1] if _spelling(model, marker) else marker

    return [span if span.trusted else Span(_MARKER.sub(escape, span.text)) for span in spans]


def _knows_markers(model: ModelInfo, layout: PromptLayout) -> bool:
    templates = (layout.template, *(msgspec.structs.astuple(layout.multi_file) if layout.multi_file else ()))
    has_tokens = all(_spelling(model, marker) for marker in _MARKER.findall("".join(templates)))
    return has_tokens and layout.turn_marker in (model.template or "")


def _spelling(model: ModelInfo, marker: str) -> str | None:
    """Return the added token for a marker, or None. In SentencePiece, the token may include a leading space (▁)."""
    return next((token for token in (marker, "▁" + marker) if token in model.added_tokens), None)


def _respelled(model: ModelInfo, template: str) -> str:
    """Return the template in the model's spelling: its token `▁<SUF>` replaces `<SUF>` and any space before it."""
    if not model.has_tokenizer or "▁<" in template:  # the engine gets text, or the template is respelled already
        return template

    def respell(match: re.Match[str]) -> str:
        marker_with_space, marker = match[0], match[1]
        spelling = _spelling(model, marker) or marker
        return marker_with_space if spelling == marker else spelling

    return _SPACED_MARKER.sub(respell, template)


def _folder_template(model: ModelInfo) -> str | None:
    """Return the template in tabby.json, which TabbyML's models have in their folder, or None."""
    try:
        text = (model.folder / "tabby.json").read_text(encoding="utf-8-sig")
        return msgspec.json.decode(text, type=_TabbyJson).prompt_template
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ApiError(f"The tabby.json of {model.name} cannot be used: {error}", status=500) from error
