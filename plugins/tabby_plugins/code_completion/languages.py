"""How each language writes a comment."""

from pathlib import PurePosixPath

from msgspec import Struct


class CommentSyntax(Struct, frozen=True):
    """The texts that start and end a comment."""

    start: str = "//"
    end: str = ""

    def commented(self, text: str) -> str:
        """Return the text with each line turned into a comment."""
        if self.end:
            text = text.replace(self.end, " ".join(self.end))  # turn */ into * /, which cannot end the comment
        return "".join(f"{self.start} {line} {self.end}".rstrip() + "\n" for line in text.splitlines())


# The languages whose comments do not start with //, under the names that VS Code, Vim and IntelliJ use for them.
_LANGUAGES = {
    "python ruby perl elixir julia shellscript sh bash zsh powershell": CommentSyntax("#"),
    "terraform hcl r yaml toml dockerfile makefile make cmake nix graphql": CommentSyntax("#"),
    "lua haskell elm sql": CommentSyntax("--"),
    "erlang latex tex matlab": CommentSyntax("%"),
    "clojure lisp scheme": CommentSyntax(";"),
    "vim": CommentSyntax('"'),
    "ocaml": CommentSyntax("(*", "*)"),
    "css scss less": CommentSyntax("/*", "*/"),
    "html xml markdown vue svelte": CommentSyntax("<!--", "-->"),
}
_BY_NAME = {name: language for names, language in _LANGUAGES.items() for name in names.split()}

# The file extensions that are not a name of their language.
_EXTENSIONS = {
    "py": "python",
    "pyi": "python",
    "rb": "ruby",
    "pl": "perl",
    "ex": "elixir",
    "exs": "elixir",
    "jl": "julia",
    "ps1": "powershell",
    "tf": "terraform",
    "yml": "yaml",
    "hs": "haskell",
    "erl": "erlang",
    "clj": "clojure",
    "el": "lisp",
    "scm": "scheme",
    "ml": "ocaml",
    "htm": "html",
    "md": "markdown",
}


def comments_of(name: str) -> CommentSyntax:
    return _BY_NAME.get(name, CommentSyntax())


def comments_of_file(path: str) -> CommentSyntax:
    """Return the comment syntax for a file, judging by its extension, or by a whole name such as Makefile."""
    extension = PurePosixPath(path).name.rpartition(".")[2].lower()
    return comments_of(_EXTENSIONS.get(extension, extension))
