"""Describes a model to plugins, from its engine if it is loaded, and otherwise from its small files."""

from contextlib import suppress

import msgspec

from tabby_core.api import Backend, ModelInfo, SetupError
from tabby_core.config.entries import field_types
from tabby_core.config.settings import FolderSettings
from tabby_core.models.model import Model


def describe_loaded(model: Model) -> ModelInfo:
    engine, jobs = model.engine, model.open_jobs.jobs
    running = min(jobs, engine.max_batch_size)
    return msgspec.structs.replace(
        _from_files(model),
        loaded=True,
        device=engine.device,
        context_length=engine.context_length,
        max_batch_size=engine.max_batch_size,
        has_tokenizer=model.tokenizer is not None,
        capabilities=_capabilities(model, engine.tasks, has_vision=bool(model.media_types)),
        prompt_names=engine.prompt_names,
        process_id=engine.process_id,
        running=running,
        waiting=jobs - running,
    )


def describe_unloaded(model: Model) -> ModelInfo:
    """This asks the backend what it would make of the model, which may read files."""
    plan, backend, settings = model.plan, model.plan.backend, model.plan.backend_settings
    if backend is None:
        return _from_files(model)
    has_vision = backend.has_vision(plan.source, settings) if settings.vision == "auto" else settings.vision is True
    return msgspec.structs.replace(
        _from_files(model),
        context_length=backend.expected_context_length(model.facts, settings),
        has_tokenizer="tokenizer.json" in plan.source.files or type(backend).read_tokenizer != Backend.read_tokenizer,
        capabilities=_capabilities(model, frozenset({plan.task}), has_vision=has_vision),
    )


def _capabilities(model: Model, tasks: frozenset[str], *, has_vision: bool) -> frozenset[str]:
    features = {"tools": model.chat.style.format, "reasoning": model.chat.reasons, "vision": has_vision}
    return tasks | {name for name, feature in features.items() if feature and "generate" in tasks}


def _from_files(model: Model) -> ModelInfo:
    plan, style, backend = model.plan, model.chat.style, model.plan.backend
    settings = {key: getattr(model.settings, key) for key in field_types(FolderSettings)} | plan.switches
    own_keys = sorted(backend.folder_keys | backend.load_keys) if backend else []
    settings |= {key: getattr(plan.backend_settings, key) for key in ("max_seq_len", "vision", *own_keys)}
    weight_files = []
    with suppress(SetupError):  # such as several quantisations and no choice, which a load reports
        weight_files = backend.weights(plan.source) if backend else []
    return ModelInfo(
        name=model.name,
        folder=plan.source.folder,
        backend=backend.name if backend else "",
        device="",
        context_length=None,
        max_batch_size=1,
        has_tokenizer="tokenizer.json" in plan.source.files,
        added_tokens=model.facts.added_tokens,
        tool_format=style.format.name if style.format else None,
        reasoning=style.tags,
        evidence=style.evidence,
        template_name=model.template_name,
        template=model.chat.source,
        settings=msgspec.to_builtins(settings),
        running=0,
        waiting=0,
        loaded=False,
        architecture=model.facts.architecture,
        weight_files=tuple(weight_files),
        adapters=plan.source.adapters,
    )
