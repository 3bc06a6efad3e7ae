"""Divides a model between the GPUs and RAM, given what each layer takes. This module only calculates."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct, structs

EXPERT_TENSORS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"

_FILL_STEPS = 20  # GPUs are filled equally, to within one part in this many


class Gpu(Struct, frozen=True):
    """A GPU that llama.cpp would use."""

    name: str
    free: int  # bytes
    uses_ram: bool = False  # its memory is the machine's, as on a Mac


class Needs(Struct, frozen=True):
    """The bytes that a model takes with one set of sizes. The lists are by layer, and the output is the last layer."""

    weights: Sequence[int]  # without the experts
    experts: Sequence[int]
    cache: Sequence[int]
    input_weights: int = 0  # these always stay in RAM
    gpu_work: int = 0  # the working buffer on each GPU
    ram_work: int = 0


class Placement(Struct, frozen=True):
    """Which parts of a model go on which GPU. All but `experts_in_ram` are llama.cpp's own parameters."""

    gpu_layers: int  # -1 means all. llama.cpp takes the last layers, and counts the output as one.
    tensor_split: tuple[float, ...] = ()  # each GPU's share; without it, the shares follow their free memory
    split_mode: str = "layer"
    main_gpu: int = 0
    experts_in_ram: tuple[int, ...] = ()  # the layers whose experts stay in RAM

    @property
    def is_whole(self) -> bool:
        return self.gpu_layers < 0 and not self.experts_in_ram

    @property
    def tensors_in_ram(self) -> str:
        """A regular expression for the names of the expert tensors that stay in RAM, or "" if there are none."""
        layers = "|".join(map(str, self.experts_in_ram))
        return layers and rf"blk\.({layers})\.{EXPERT_TENSORS}"

    def first_on_gpu(self, needs: Needs) -> int:
        return 0 if self.gpu_layers < 0 else max(len(needs.weights) - self.gpu_layers, 0)

    def bytes_on_gpu(self, needs: Needs) -> list[int]:
        """Return what each layer that is on a GPU takes there."""
        in_ram = set(self.experts_in_ram)
        layers = range(self.first_on_gpu(needs), len(needs.weights))
        return [needs.weights[n] + needs.cache[n] + (0 if n in in_ram else needs.experts[n]) for n in layers]

    def __str__(self) -> str:
        on_gpu = {-1: "all layers", 0: "no layers"}.get(self.gpu_layers, f"{self.gpu_layers} layers")
        split = ":".join(f"{share:g}" for share in self.tensor_split)
        gpus = f"the GPUs, split {split}" if len(self.tensor_split) > 1 and self.gpu_layers else "the GPU"
        experts = f", and the experts of {len(self.experts_in_ram)} in RAM" if self.experts_in_ram else ""
        return f"{on_gpu} on {gpus}{experts}"


ON_CPU = Placement(0, split_mode="none", main_gpu=-1)  # llama.cpp then opens no GPU at all


def fit(wanted: Placement, needs: Needs, rooms: Sequence[int]) -> Placement | None:
    """Return the placement with a split that keeps each GPU within its room, or None. A given split is only checked."""
    layers = wanted.bytes_on_gpu(needs)
    rooms = [max(room - needs.gpu_work, 0) for room in rooms]
    if sum(layers) > sum(rooms):
        return None
    if len(rooms) < 2 or not layers:
        return wanted
    shares = wanted.tensor_split + (0.0,) * (len(rooms) - len(wanted.tensor_split))
    if wanted.split_mode != "layer":  # every layer is cut in these proportions
        if not any(shares):
            shares = tuple(round(room / sum(rooms), 3) for room in rooms)
        loads = [sum(layers) * share / sum(shares) for share in shares]
    elif any(shares):
        loads = _loads(layers, shares)
    else:
        layer_counts = _deal_evenly(layers, rooms)
        return structs.replace(wanted, tensor_split=layer_counts) if layer_counts else None
    is_within = all(load <= room for load, room in zip(loads, rooms, strict=True))
    return structs.replace(wanted, tensor_split=shares) if is_within else None


def fit_most(whole: Placement, needs: Needs, rooms: Sequence[int]) -> Placement:
    """Return the placement that keeps the most of the model on the GPUs."""
    attempts = (fit(smaller, needs, rooms) for smaller in _ever_smaller(whole, needs))
    return next(filter(None, attempts), ON_CPU)


def _ever_smaller(whole: Placement, needs: Needs) -> Iterator[Placement]:
    """Experts move to RAM first, because they are most of such a model's size and each token uses only a few."""
    sparse = [layer for layer, size in enumerate(needs.experts) if size]
    for count in range(len(sparse) + 1):
        # They are taken from all over the model. Each GPU has a run of layers, and so each is relieved.
        evenly_spaced = tuple(sparse[n * len(sparse) // count] for n in range(count))
        yield structs.replace(whole, experts_in_ram=evenly_spaced)
    for layers in reversed(range(1, len(needs.weights))):
        yield structs.replace(whole, gpu_layers=layers, experts_in_ram=tuple(sparse))


def _deal_evenly(layers: Sequence[int], rooms: Sequence[int]) -> tuple[int, ...] | None:
    """Fill a twentieth of each room, then two, and so on until all layers fit. Return each GPU's number of layers."""
    for step in range(1, _FILL_STEPS + 1):
        counts: list[int] = []
        for room in rooms:
            totals_of_rest = list(accumulate(layers[sum(counts) :]))
            counts.append(bisect_right(totals_of_rest, room * step // _FILL_STEPS))
        if sum(counts) == len(layers):
            return tuple(counts)
    return None


def _loads(layers: Sequence[int], shares: Sequence[float]) -> list[float]:
    """Return each GPU's bytes. llama.cpp goes by count and not size: of 8 layers, shares of 3:1 get 6 and 2."""
    ends = [end / sum(shares) for end in accumulate(shares)]
    loads = [0.0] * len(shares)
    for index, size in enumerate(layers):
        loads[bisect_right(ends, index / len(layers))] += size  # the first GPU whose share ends after the layer's start
    return loads
