"""What a child process costs: each embedded backend with `isolate` on, against the same with it off."""

from tests.benchmarks.streams import compare, rates, served
from tests.support.files import smollm2_folder
from tests.support.process import serve_process
from tests.support.weights.gguf import smollm2_gguf

# Many short rounds, because the machine's speed drifts by more than the cost that is measured.
TOKENS = {"llamacpp": 16, "transformers": 8}
ROUNDS = {1: 200, 8: 80}


def main():
    for backend, model in (("llamacpp", smollm2_gguf()), ("transformers", smollm2_folder())):
        keys = {"model_name": model}
        with serve_process({"model": keys}) as isolated, serve_process({"model": keys | {"isolate": False}}) as shared:
            for streams, rounds in ROUNDS.items():
                ours, baseline = rates([served(isolated, streams), served(shared, streams)], TOKENS[backend], rounds)
                compare(
                    f"{backend} in a child process, {streams} at once / in the server", ours, baseline, at_least=0.97
                )


if __name__ == "__main__":
    main()
