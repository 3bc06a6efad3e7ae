"""The transformers backend over HTTP, against `generate` on the same weights and device."""

from statistics import median

import torch
import transformers

from tests.benchmarks.streams import compare, fresh_prompts, rates, served
from tests.support.files import smollm2_folder
from tests.support.process import serve_process

WORKLOADS = [(1, 48, 5), (8, 24, 7)]  # streams, tokens, rounds


def library(model, tokenizer, streams):
    def generate(tokens):
        inputs = tokenizer(fresh_prompts(streams), return_tensors="pt").to(model.device)
        output = model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return output[:, inputs.input_ids.shape[1] :].numel()

    return generate


def main():
    folder, device = smollm2_folder(), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        for dtype in ("float32", "bfloat16")
    ]
    with serve_process({"model": {"model_name": folder}}) as server:
        for streams, tokens, rounds in WORKLOADS:
            theirs = [library(model, tokenizer, streams) for model in models]
            ours, float32, bfloat16 = rates([served(server, streams), *theirs], tokens, rounds)
            fastest = max(float32, bfloat16, key=median)
            compare(f"transformers / generate in its faster dtype, {streams} streams", ours, fastest, at_least=1.2)


if __name__ == "__main__":
    main()
