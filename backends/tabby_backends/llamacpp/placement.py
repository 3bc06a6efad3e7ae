"""Lists the ways to divide a model between the GPU and RAM, from the fastest to the one that needs no GPU memory."""

from msgspec import Struct

STEPS = 8  # Each attempt reads the model again, so layers move to RAM an eighth at a time.


class Placement(Struct, frozen=True):
    """Which parts of a model go on the GPU."""

    gpu_layers: int  # -1 means all. llama.cpp takes the last layers, and counts the output as one.
    expert_layers_in_ram: int = 0  # The experts of this many layers, from the first, stay in RAM.

    @property
    def tensors_in_ram(self) -> str:
        """A regular expression for the names of the expert tensors that stay in RAM, or "" if there are none."""
        layers = "|".join(map(str, range(self.expert_layers_in_ram)))
        return layers and rf"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"

    def share_in_ram(self, layers: int) -> float:
        """Return the fraction of the layers, and so of the cache, that is not on the GPU."""
        return 0.0 if self.gpu_layers < 0 else max(0.0, 1 - self.gpu_layers / (layers + 1))

    def __str__(self) -> str:
        on_gpu = {-1: "all layers", 0: "no layers"}.get(self.gpu_layers, f"{self.gpu_layers} layers")
        experts = f", and the experts of {self.expert_layers_in_ram} in RAM" if self.tensors_in_ram else ""
        return f"{on_gpu} on the GPU{experts}"


def smaller_placements(layers: int, *, has_experts: bool) -> list[Placement]:
    """Return what to try, in order, when the whole model does not fit on the GPU.

    Experts move to RAM first, because they are most of such a model's size and each token uses only a few of them.
    """
    counts = sorted({-(-layers * step // STEPS) for step in range(1, STEPS + 1)})
    experts_moved = [Placement(-1, count) for count in counts] if has_experts else []
    return experts_moved + [Placement(layers - count, layers if has_experts else 0) for count in counts]
