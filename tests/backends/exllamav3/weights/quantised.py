"""Makes random EXL3 weights. Any bits are a valid trellis, so no model has to be converted."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128  # EXL3 rotates blocks of this many inputs and outputs.
MUL1 = 0x83DCD12D  # This number marks the codebook that the library's converter uses by default.
LINEAR = re.compile(r".*(proj\w*|lm_head|\.fc)\.weight")


def random_linear(name, outputs, inputs, bits=4, gain=1.0):
    """Return the tensors of a layer whose weights have a deviation of about `gain / sqrt(inputs)`."""
    return {
        f"{name}.trellis": torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, 16 * bits), dtype=torch.int16),
        f"{name}.suh": (torch.randn(inputs).sign() * gain / inputs**0.5).half(),
        f"{name}.svh": torch.randn(outputs).sign().half(),
        f"{name}.mul1": torch.tensor(MUL1, dtype=torch.uint32).view(torch.int32),
    }


def mark_as_exl3(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "exl3"}}))


def write_quantised(original, folder):
    """Copy a model with random EXL3 weights in its linear layers, and give the original the same values."""
    from exllamav3.modules.quant import LinearEXL3

    shutil.copytree(original, folder)
    torch.manual_seed(0)
    (file,) = original.glob("*.safetensors")
    plain, quantised = load_file(file), load_file(file)
    for name, weight in plain.items():
        if LINEAR.fullmatch(name) and not any(size % BLOCK for size in weight.shape):
            outputs, inputs = weight.shape
            gain = float(weight.float().std()) * inputs**0.5
            tensors = random_linear(name.removesuffix(".weight"), outputs, inputs, 6 if "lm_head" in name else 4, gain)
            del quantised[name]
            quantised |= tensors
            layer = LinearEXL3(
                None, inputs, outputs, **{key.split(".")[-1]: one.cuda() for key, one in tensors.items()}
            )
            weight.copy_(layer.get_weight_tensor().T)
    save_file({name: weight.clone() for name, weight in plain.items()}, file, {"format": "pt"})
    save_file(quantised, folder / file.name)
    mark_as_exl3(folder)
    return folder
