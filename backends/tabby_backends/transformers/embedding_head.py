"""The steps between a transformer's output and the finished vector or score, as sentence-transformers lists them."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor, nn

from tabby_backends.common.embedding.files import Module, read_file
from tabby_core.api import JsonObject, ModelSource, SetupError

Layer = Callable[[Tensor], Tensor]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older files have a flag for each mode. The vectors of several modes are joined in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATION = re.compile(
    r"torch\.[\w.]*\b(Identity|Tanh|Sigmoid|ReLU|ReLU6|LeakyReLU|ELU|SELU|GELU|SiLU|Mish|Softplus|Softsign)"
)


class Pooling(Struct, frozen=True):
    """Makes one vector of the vectors of an input's tokens."""

    pooling_mode: Mode | tuple[Mode, ...] = ()
    include_prompt: bool = True

    @classmethod
    def read(cls, source: ModelSource, module: Module) -> "Pooling":
        file = module.file("config.json")
        if file not in source.files:
            raise SetupError(f"modules.json lists a pooling step, but {source.folder / file} is missing")
        stated = read_file(source, file, cls)
        flags = read_file(source, file, JsonObject)
        flagged = tuple(mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag))
        return cls(stated.pooling_mode or flagged or "mean", stated.include_prompt)

    def __call__(self, tokens: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Reduce [inputs, tokens, width] to [inputs, width], over each input's tokens from its start up to its end."""
        modes = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        return torch.cat([_pool(mode, tokens, starts, ends) for mode in modes], dim=1)


def _pool(mode: Mode, tokens: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        chosen = starts if mode == "cls" else ends - 1
        return tokens[torch.arange(len(tokens)), chosen].float()
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    is_pooled = (starts[:, None] <= positions) & (positions < ends[:, None])
    is_left_out = ~is_pooled[..., None]
    if mode == "max":
        return tokens.float().masked_fill(is_left_out, -torch.inf).amax(dim=1)
    weights = is_pooled.float() * (positions + 1 if mode == "weightedmean" else 1)
    weighted_sum = (weights[:, None] @ tokens.float().masked_fill(is_left_out, 0))[:, 0]
    total_weight = weights.sum(dim=1, keepdim=True)
    return weighted_sum / (total_weight.sqrt() if mode == "mean_sqrt_len_tokens" else total_weight)


class _DenseConfig(Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _Dense(nn.Module):
    def __init__(self, config: _DenseConfig) -> None:
        super().__init__()
        sizes = config.in_features, config.out_features
        self.linear = nn.Linear(*sizes, bias=config.bias)
        self.activation = activation_named(config.activation_function)
        self.residual: Layer | None = None
        if config.use_residual:
            keeps_width = config.in_features == config.out_features
            self.residual = nn.Identity() if keeps_width else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output + self.residual(vectors) if self.residual else output


class _LayerNormConfig(Struct):
    dimension: int


def read_layers(source: ModelSource, modules: Sequence[Module], device: torch.device) -> list[Layer]:
    layers: list[Layer] = []
    for module in modules:
        config = module.file("config.json")
        match module.kind:
            case "Dense":
                layers.append(_with_weights(_Dense(read_file(source, config, _DenseConfig)), source, module).to(device))
            case "LayerNorm":
                layer = nn.Sequential()  # The file names its tensors norm.weight and norm.bias.
                layer.add_module("norm", nn.LayerNorm(read_file(source, config, _LayerNormConfig).dimension))
                layers.append(_with_weights(layer, source, module).to(device))
            case "Normalize":
                layers.append(nn.functional.normalize)
            case "Dropout":
                pass
            case _:
                raise SetupError(f"modules.json lists {module.type}, a step that this server cannot run at that place")
    return layers


def activation_named(name: str) -> Layer:
    """Return the activation for a class's name from a model's files, without importing what it names."""
    if not (known := _ACTIVATION.fullmatch(name)):
        raise SetupError(f"the model asks for the activation {name!r}, which is not one of torch's usual ones")
    layer: Layer = getattr(nn, known[1])()
    return layer


def _with_weights(layer: nn.Module, source: ModelSource, module: Module) -> nn.Module:
    file = module.file("model.safetensors")
    if file not in source.files:
        raise SetupError(
            f"{source.folder} has no {file}, and pickled weights are never read because they can hold code"
        )
    layer.load_state_dict(load_file(source.folder / file))
    return layer.requires_grad_(False)
