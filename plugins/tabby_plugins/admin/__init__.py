"""TabbyAPI's routes for front ends and operators: models, adapters, downloads, tokens, templates and presets."""

import asyncio
from functools import partial

from tabby_core.api import JsonObject, Route, Services, hookimpl
from tabby_plugins.admin import loading, loras, model_list, presets, service, templates, tokens
from tabby_plugins.admin.download import DownloadRequest, download
from tabby_plugins.admin.model_choice import ModelChoice
from tabby_plugins.admin.status import StatusRoute


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    models = services.models
    lora_lock = asyncio.Lock()  # a change builds on the adapters that the one before it left
    return [
        Route("GET", "/v1/model", partial(model_list.current, models), "user"),
        Route("GET", "/v1/model/list", partial(model_list.listing, models), "user"),
        Route("GET", "/v1/model/draft/list", partial(model_list.drafts, models), "user"),
        Route("GET", "/props", partial(model_list.props, models), "user"),
        Route("POST", "/v1/model/load", partial(loading.load, models), "admin", JsonObject),
        Route("POST", "/v1/model/unload", partial(loading.unload, models), "admin", loading.UnloadRequest),
        Route("GET", "/v1/lora", partial(loras.current, models), "user"),
        Route("GET", "/v1/loras", partial(loras.listing, models), "user"),
        Route("GET", "/v1/lora/list", partial(loras.listing, models), "user"),
        Route("POST", "/v1/lora/load", partial(loras.load, models, lora_lock), "admin", loras.LoraLoadRequest),
        Route("POST", "/v1/lora/unload", partial(loras.unload, models, lora_lock), "admin", ModelChoice),
        Route("POST", "/v1/download", partial(download, services), "admin", DownloadRequest),
        Route("GET", "/v1/templates", partial(templates.listing, models), "user"),
        Route("GET", "/v1/template/list", partial(templates.listing, models), "user"),
        Route("POST", "/v1/template/switch", partial(templates.switch, models), "admin", templates.TemplateChoice),
        Route("POST", "/v1/template/unload", partial(templates.unload, models), "admin", ModelChoice),
        Route("GET", "/v1/sampling/overrides", partial(presets.listing, models), "user"),
        Route("GET", "/v1/sampling/override/list", partial(presets.listing, models), "user"),
        Route("POST", "/v1/sampling/override/switch", partial(presets.switch, models), "admin", presets.PresetChoice),
        Route("POST", "/v1/sampling/override/unload", partial(presets.unload, models), "admin", ModelChoice),
        Route("POST", "/v1/token/encode", partial(tokens.encode, services), "user", tokens.EncodeRequest),
        Route("POST", "/v1/token/decode", partial(tokens.decode, services), "user", tokens.DecodeRequest),
        Route("GET", "/v1/status", StatusRoute(services).status, "admin"),
        Route("GET", "/.well-known/serviceinfo", service.info, "user"),
        Route("GET", "/v1/auth/permission", service.permission, "user"),
    ]
