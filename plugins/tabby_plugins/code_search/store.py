"""The layout of the index on disk: a tantivy index in data_dir/index, and its version in format.json there.

Each definition is one document. Each repository also has one document, its manifest, which records the state of its
files. Both kinds are in the same index, so a commit changes them together or not at all.
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import tantivy
from msgspec import Struct

from tabby_core.api import SearchHit, SetupError
from tabby_plugins.code_search.definitions import Definition
from tabby_plugins.code_search.files import Stamp
from tabby_plugins.code_search.words import ANALYZER, for_analyzer, name_key

# Increase this with any change to the schema, the manifest, the text taken from a file, or its splitting into words.
FORMAT_VERSION = 1

_REMEDY = "run `tabby-core index --rebuild`"
_MAX_REMARK_CHARACTERS = 600


class _Format(Struct):
    version: int


class StoredDefinition(SearchHit, frozen=True, kw_only=True):
    """A hit, and two more fields that its vector is made from. An index from a release without vectors lacks them."""

    owner: str = ""
    remarks: str = ""


class Manifest(Struct):
    """The files of one repository that are in the index, and their state when they were read."""

    url: str
    configured: bool  # true if the config listed it; it is then removed once the config no longer does
    files: dict[str, Stamp] = {}


def _schema() -> tantivy.Schema:
    """Return the fields of both kinds of document. A manifest has only `manifest_of`, which is its URL, and `json`."""
    builder = tantivy.SchemaBuilder()
    for exact in ("repository", "file", "manifest_of", "language", "kind", "name", "name_key"):
        builder.add_text_field(exact, tokenizer_name="raw", index_option="basic")
    builder.add_text_field("scope", tokenizer_name="whitespace", index_option="freq")
    builder.add_text_field("name_words", tokenizer_name="words", index_option="freq")
    builder.add_text_field("text", tokenizer_name="words")
    builder.add_bytes_field("json", stored=True)  # a StoredDefinition or a Manifest
    return builder.build()


SCHEMA = _schema()


def revision(folder: Path, file: str = "meta.json") -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced, or None without it. A commit replaces meta.json."""
    try:
        status = (folder / file).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


def open_index(folder: Path) -> tantivy.Index:
    try:
        version = msgspec.json.decode((folder / "format.json").read_bytes(), type=_Format).version
        if version != FORMAT_VERSION:
            raise SetupError(f"the index has format {version}, and this release reads {FORMAT_VERSION}: {_REMEDY}")
        index = tantivy.Index.open(os.fspath(folder))
        index.config_reader("manual")  # a later commit shows only after `reload`
        index.register_tokenizer("words", ANALYZER)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(f"the index cannot be read ({error}): {_REMEDY}") from error
    return index


def make_private(folder: Path) -> None:
    """Hide a folder that exists already from other users. Tantivy and git make files that anyone can read."""
    with suppress(OSError):
        folder.chmod(0o700)


def open_or_create(folder: Path, *, replace_unreadable: bool) -> tantivy.Index:
    """Open the index, or make an empty one. With `replace_unreadable`, a damaged or outdated one is deleted."""
    make_private(folder)
    if revision(folder) is not None:
        try:
            return open_index(folder)
        except SetupError:
            if not replace_unreadable:
                raise
            shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / "format.json").write_bytes(msgspec.json.encode(_Format(FORMAT_VERSION)))
    tantivy.Index(SCHEMA, os.fspath(folder))  # this writes the files of an empty index
    return open_index(folder)


def file_key(url: str, path: str) -> str:
    return f"{url}\n{path}"


def package_and_module(path: str) -> list[str]:
    """Return the names of a file's folder, if it has one, and of the file without its suffix."""
    return path.rpartition(".")[0].split("/")[-2:]


def definition_document(url: str, path: str, language: str, ordinal: int, found: Definition) -> tantivy.Document:
    """Return the document for one definition. `ordinal` is its position among those of its file."""
    file = file_key(url, path)
    hit = StoredDefinition(
        id=(zlib.crc32(file.encode()) + ordinal) % 2**31,  # the same in every run, and fits a signed int32
        score=0,  # `read_hit` fills it in
        git_url=url,
        filepath=path,
        language=language,
        kind=found.kind,
        name=found.name,
        body=found.body,
        owner=found.owner,
        remarks=found.remarks[:_MAX_REMARK_CHARACTERS],
    )
    # The scope holds the names that a caller may write before this one: its package, its module and its class.
    scope = [*package_and_module(path), found.owner]
    return tantivy.Document(
        repository=url,
        file=file,
        language=language,
        kind=found.kind,
        name=found.name,
        name_key=name_key(found.name),
        name_words=for_analyzer(found.name),
        scope=" ".join(map(name_key, scope)),
        text=for_analyzer(found.searched),
        json=msgspec.json.encode(hit),
    )


def manifest_document(manifest: Manifest) -> tantivy.Document:
    return tantivy.Document(manifest_of=manifest.url, json=msgspec.json.encode(manifest))


def read_hit(searcher: tantivy.Searcher, score: float, address: tantivy.DocAddress) -> SearchHit:
    return msgspec.structs.replace(msgspec.json.decode(searcher.doc(address)["json"][0], type=SearchHit), score=score)


def indexed_urls(searcher: tantivy.Searcher) -> list[str]:
    live = tantivy.Query.all_query()  # the terms of deleted documents linger, so only live ones are counted
    return [url for url, count in searcher.terms_with_prefix("manifest_of", "", filter_query=live) if count]


def read_manifest(searcher: tantivy.Searcher, url: str) -> Manifest:
    [(_, address)] = searcher.search(tantivy.Query.term_query(SCHEMA, "manifest_of", url, "basic"), 1).hits
    return msgspec.json.decode(searcher.doc(address)["json"][0], type=Manifest)


def all_definitions(searcher: tantivy.Searcher) -> Iterator[StoredDefinition]:
    for url in indexed_urls(searcher):
        of_repository = tantivy.Query.term_query(SCHEMA, "repository", url, "basic")
        for _, address in searcher.search(of_repository, searcher.num_docs, count=False).hits:
            yield msgspec.json.decode(searcher.doc(address)["json"][0], type=StoredDefinition)


def content_digest(searcher: tantivy.Searcher) -> str:
    """Return a value that changes whenever an indexed file does. Unlike `revision`, it survives a copy of the index."""
    files = {url: read_manifest(searcher, url).files for url in indexed_urls(searcher)}
    return hashlib.sha256(msgspec.json.encode(files, order="sorted")).hexdigest()
