"""What a child process costs: each embedded backend with `isolate` on, against the same with it off."""

from tests.benchmarks.streams import compare, rates, served
from tests.support.files import smollm2_folder
from tests.support.gguf import smollm2_gguf
from tests.support.process import serve_process


def main():
    for backend, model, tokens, rounds in (
        ("llamacpp", smollm2_gguf(), 24, 40),
        ("transformers", smollm2_folder(), 12, 30),
    ):
        keys = {"model_name": model, "speculation": False}
        with serve_process({"model": keys}) as isolated, serve_process({"model": keys | {"isolate": False}}) as shared:
            for streams in (1, 8):
                ours, baseline = rates([served(isolated, streams), served(shared, streams)], tokens, rounds)
                compare(
                    f"{backend} in a child process, {streams} at once / in the server", ours, baseline, at_least=0.97
                )


if __name__ == "__main__":
    main()
