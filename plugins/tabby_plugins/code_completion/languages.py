"""How each language writes a comment."""

from pathlib import PurePosixPath

from msgspec import Struct


class CommentSyntax(Struct, frozen=True):
    """The texts that start and end a comment."""

    start: str = "//"
    end: str = ""

    def commented(self, text: str) -> str:
        if self.end:
            text = text.replace(self.end, " ".join(self.end))  # turn */ into * /, which cannot end the comment
        return "".join(f"{self.start} {line} {self.end}".rstrip() + "\n" for line in text.splitlines())


# The languages whose comments do not start with //, under the names that VS Code, Vim and IntelliJ use for them.
# A name is followed by those of the language's file extensions that differ from it.
_LANGUAGES = {
    "python .py .pyi ruby .rb perl .pl elixir .ex .exs julia .jl shellscript sh bash zsh": CommentSyntax("#"),
    "powershell .ps1 terraform .tf hcl r yaml .yml toml dockerfile makefile make cmake nix graphql": CommentSyntax("#"),
    "lua haskell .hs elm sql": CommentSyntax("--"),
    "erlang .erl latex tex matlab": CommentSyntax("%"),
    "clojure .clj lisp .el scheme .scm": CommentSyntax(";"),
    "vim": CommentSyntax('"'),
    "ocaml .ml": CommentSyntax("(*", "*)"),
    "css scss less": CommentSyntax("/*", "*/"),
    "html .htm xml markdown .md vue svelte": CommentSyntax("<!--", "-->"),
}
_BY_NAME = {name: language for names, language in _LANGUAGES.items() for name in names.split()}


def comments_of(name: str) -> CommentSyntax:
    return _BY_NAME.get(name, CommentSyntax())


def comments_of_file(path: str) -> CommentSyntax:
    """Return the comment syntax for a file, judging by its extension, or by a whole name such as Makefile."""
    extension = PurePosixPath(path).name.rpartition(".")[2].lower()
    return _BY_NAME.get(f".{extension}") or comments_of(extension)
