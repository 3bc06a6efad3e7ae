"""Indexing, search and retrieval on the standard library of the Python that runs this, without its tests."""

import ast
import random
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import tantivy
import tree_sitter
import tree_sitter_python

from tabby_plugins.code_search import SearchSettings
from tabby_plugins.code_search.indexer import Indexer
from tabby_plugins.code_search.repositories import parse_repository
from tabby_plugins.code_search.words import words
from tests.benchmarks.report import report
from tests.support.files import smollm2_folder
from tests.support.process import TABBY_CORE, serve_process
from tests.support.replay_engine import Script, replay_process

LEFT_OUT = {"test", "tests", "idle_test", "site-packages"}
EDITOR_LINES = 20  # what an editor sends on each side of the cursor
SAMPLES = 200
BARE_QUERY = """
[(function_definition name: (_) @name) (class_definition name: (_) @name)] @body
(module (expression_statement (assignment left: (identifier) @name) @body))
"""


def copy(source, paths, target):
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, target / path)
    return target


def seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def p95(values):
    return statistics.quantiles(values, n=20)[-1]


def bare_index(corpus, folder):
    """The baseline: the same definitions, with no splitting of names and no record of the files."""
    schema = tantivy.SchemaBuilder()
    for field in ("filepath", "name", "body"):
        schema.add_text_field(field, stored=True)
    writer = tantivy.Index(schema.build(), str(folder)).writer(num_threads=1)
    grammar = tree_sitter.Language(tree_sitter_python.language())
    parser, query = tree_sitter.Parser(grammar), tree_sitter.Query(grammar, BARE_QUERY)
    for file in corpus.rglob("*.py"):
        for _, captures in tree_sitter.QueryCursor(query).matches(parser.parse(file.read_bytes()).root_node):
            fields = {field: nodes[0].text.decode(errors="replace") for field, nodes in captures.items()}
            writer.add_document(tantivy.Document(filepath=str(file), **fields))
    writer.commit()
    writer.wait_merging_threads()


def index(corpus, data_dir):
    with closing(Indexer(data_dir, SearchSettings())) as indexer:
        indexer.update(parse_repository(str(corpus)))
        indexer.commit()


def best_times(scratch, *runs):
    """The best of three for each, taken in turns, and each into an empty folder."""
    rounds = [[seconds(run, corpus, Path(tempfile.mkdtemp(dir=scratch))) for run, corpus in runs] for _ in range(3)]
    return map(min, zip(*rounds, strict=True))


def measure_indexing(corpus, paths, scratch):
    bare, ours = best_times(scratch, (bare_index, corpus), (index, corpus))
    detail = f"{len(paths)} files in {ours:.2f} s; bare {bare:.2f} s"
    report("Indexing speed against a bare tree-sitter and tantivy loop", bare / ours, detail, at_least=0.7)

    tenth = paths[::10]
    for number in range(10):
        copy(corpus, tenth, scratch / "copies" / str(number))
    small, large = best_times(scratch, (index, scratch / "copies" / "0"), (index, scratch / "copies"))
    detail = f"{len(tenth)} files in {small:.2f} s; ten copies in {large:.2f} s"
    report("Indexing time at ten times the files", large / small, detail, at_most=12)

    (scratch / "config.yml").write_text("data_dir: data")
    command = [*TABBY_CORE, "index", corpus]
    first, again = (seconds(subprocess.run, command, cwd=scratch, check=True, capture_output=True) for _ in range(2))
    report("`tabby-core index` with no change, as a process", again, f"first run {first:.2f} s", unit=" s", at_most=1)


def calls_across_files(corpus, paths):
    """Each call, by an imported name or module, of a function that another file defines at its top level."""
    sources = {path: (corpus / path).read_text(errors="replace") for path in paths}
    trees = {path: ast.parse((corpus / path).read_bytes()) for path in paths}
    homes = {
        ".".join([*(part for part in path.with_suffix("").parts if part != "__init__"), node.name]): path
        for path, tree in trees.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    for path, tree in trees.items():
        nodes, lines, imported = list(ast.walk(tree)), sources[path].split("\n"), {}
        for node in nodes:
            if isinstance(node, ast.Import):
                imported |= {alias.asname: alias.name for alias in node.names if alias.asname}
                imported |= {
                    alias.name.split(".")[0]: alias.name.split(".")[0] for alias in node.names if not alias.asname
                }
            elif isinstance(node, ast.ImportFrom):
                package = [*(path.parts[: -node.level] if node.level else ()), *filter(None, [node.module])]
                imported |= {alias.asname or alias.name: ".".join([*package, alias.name]) for alias in node.names}
        for callee in (node.func for node in nodes if isinstance(node, ast.Call)):
            first, *rest = ast.unparse(callee).split(".")
            target = ".".join([imported.get(first, "?"), *rest])
            if homes.get(target, path) != path:
                row, line = callee.end_lineno - 1, lines[callee.end_lineno - 1].encode()
                before = [*lines[max(0, row - EDITOR_LINES + 1) : row], line[: callee.end_col_offset].decode() + "("]
                suffix = "\n".join(["", *lines[row + 1 : row + EDITOR_LINES]])
                rest_of_line = line[callee.end_col_offset + 1 :].decode()
                segments = {"prefix": "\n".join(before), "suffix": suffix, "filepath": path.as_posix()}
                yield segments, homes[target].as_posix(), target.rpartition(".")[2], rest_of_line


def measure_search(client, names):
    common = ["get", "self", "return None", "def __init__(self", "kind:class error", "open file language:python"]
    queries = [*names, *(" ".join(words(name)) for name in names), *(name[:4] for name in names), *common * 10]
    times = [
        seconds(lambda q=query: client.get("/v1beta/search", params={"q": q}).raise_for_status()) for query in queries
    ]
    detail = f"{len(queries)} queries; median {statistics.median(times) * 1000:.2f} ms"
    report("Search p95, over HTTP", p95(times) * 1000, detail, unit=" ms", at_most=10)


def measure_retrieval(client, calls):
    def complete(segments, *, retrieval):
        options = {"return_snippets": True, "disable_retrieval_augmented_code_completion": not retrieval}
        started = time.perf_counter()
        reply = client.post(
            "/v1/completions", json={"language": "python", "segments": segments, "debug_options": options}
        )
        return time.perf_counter() - started, reply.raise_for_status().json()["debug_data"]["snippets"]

    complete({"prefix": "warm_up()\nopen("}, retrieval=True)
    added, found = [], 0
    for segments, home, name, _ in calls:
        with_retrieval, snippets = complete(segments, retrieval=True)  # first, so that it pays for all that is cold
        added.append((with_retrieval - complete(segments, retrieval=False)[0]) * 1000)
        found += any(snippet["filepath"] == home and f"def {name}(" in snippet["body"] for snippet in snippets)
    detail = f"each at a new place; p95 {p95(added):.2f} ms"
    report("Retrieval's mean addition to a completion", statistics.mean(added), detail, unit=" ms", at_most=10)
    detail = f"{found} of {len(calls)} calls across files"
    report("The called function's signature is shown", 100 * found / len(calls), detail, unit="%")


def main():
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted(file.relative_to(library) for file in library.rglob("*.py"))
    paths = [path for path in paths if not LEFT_OUT & set(path.parts)]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        corpus = copy(library, paths, scratch / "library")
        measure_indexing(corpus, paths, scratch)
        calls = random.Random(0).sample(list(calls_across_files(corpus, paths)), SAMPLES)
        # An engine that answers at once leaves only the server's own time, with a real tokenizer.
        with replay_process(Script(text=")")) as engine:
            model = {"model_name": smollm2_folder(), "backend": "remote", "remote_url": engine.url}
            with (
                serve_process({"model": model, "data_dir": scratch / "data"}) as server,
                httpx.Client(base_url=server.url) as client,
            ):
                measure_search(client, [name for _, _, name, _ in calls])
                measure_retrieval(client, calls)


if __name__ == "__main__":
    main()
