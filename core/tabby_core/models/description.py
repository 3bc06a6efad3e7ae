"""Describes a model to plugins, from its engine if it is loaded, and otherwise from its small files."""

import msgspec

from tabby_core.api import Backend, ModelInfo
from tabby_core.config.entries import field_types
from tabby_core.config.settings import FolderSettings
from tabby_core.models.model import Model
from tabby_core.models.spec import ModelSpec
from tabby_core.models.stores.finder import weights_of


def describe_loaded(model: Model) -> ModelInfo:
    engine = model.engine
    jobs = model.open_jobs.jobs
    running = min(jobs, engine.max_batch_size)
    return msgspec.structs.replace(
        _from_files(model.spec),
        loaded=True,
        device=engine.device,
        context_length=engine.context_length,
        max_batch_size=engine.max_batch_size,
        has_tokenizer=model.tokenizer is not None,
        heals_tokens=model.heals_tokens,
        capabilities=_capabilities(model.spec, engine.tasks, has_vision=bool(model.media_types)),
        prompt_names=engine.prompt_names,
        process_id=engine.process_id,
        cache_use=engine.cache_use(),
        running=running,
        waiting=jobs - running,
    )


def describe_unloaded(spec: ModelSpec) -> ModelInfo:
    """Describe a model as its backend expects to load it. This may read files."""
    plan = spec.plan
    backend, settings = plan.backend, plan.backend_settings
    info = _from_files(spec)
    if backend is None:
        return info
    has_vision = backend.has_vision(plan.source, settings) if settings.vision == "auto" else settings.vision is True
    has_tokenizer = info.has_tokenizer or type(backend).read_tokenizer != Backend.read_tokenizer
    return msgspec.structs.replace(
        info,
        context_length=backend.expected_context_length(spec.facts, settings),
        has_tokenizer=has_tokenizer,
        heals_tokens=has_tokenizer,  # a guess, as token healing also depends on the engine
        capabilities=_capabilities(spec, frozenset({plan.task}), has_vision=has_vision),
    )


def _capabilities(spec: ModelSpec, tasks: frozenset[str], *, has_vision: bool) -> frozenset[str]:
    features = {"tools": spec.chat.style.format, "reasoning": spec.chat.style.reasons, "vision": has_vision}
    return tasks | {name for name, feature in features.items() if feature and "generate" in tasks}


def _from_files(spec: ModelSpec) -> ModelInfo:
    """Return what the model's files and config say. What only an engine knows is left at a neutral value."""
    plan = spec.plan
    backend = plan.backend
    style = spec.chat.style
    settings = {key: getattr(plan.settings, key) for key in field_types(FolderSettings)}
    settings |= {format_.switch: style.format == format_ for format_ in plan.formats if format_.switch in plan.entries}
    # Of the backend's keys, only those are shown that a model's folder or an admin's load request may set.
    backend_keys = sorted(backend.folder_keys | backend.load_keys) if backend else []
    settings |= {key: getattr(plan.backend_settings, key) for key in ("max_seq_len", "vision", *backend_keys)}
    return ModelInfo(
        name=plan.name,
        folder=plan.source.folder,
        backend=backend.name if backend else "",
        device="",
        context_length=None,
        max_batch_size=1,
        has_tokenizer="tokenizer.json" in plan.source.files,
        added_tokens=spec.facts.added_tokens,
        tool_format=style.format.name if style.format else None,
        reasoning=style.tags if style.reasons else None,
        evidence=style.evidence,
        template_name=spec.template_name,
        template=spec.chat.source,
        preset_name=spec.preset.name,
        preset_overrides=msgspec.to_builtins(spec.preset.overrides),
        settings=msgspec.to_builtins(settings),
        running=0,
        waiting=0,
        loaded=False,
        architecture=spec.facts.architecture,
        weight_files=tuple(weights_of(backend, plan.source)) if backend else (),
        adapters=plan.source.adapters,
        configured_names=tuple(filter(None, (plan.settings.model_name, *plan.settings.alias))),
    )
