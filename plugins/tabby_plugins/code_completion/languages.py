"""For each language, how to write a comment and where a completion should end."""

from msgspec import Struct


class Language(Struct, frozen=True):
    """The comment syntax of a programming language, and the keywords at which a completion stops."""

    comment: str = ""  # the text that starts a comment
    keywords: str = ""  # separated by spaces; each begins a new definition when it starts an unindented line
    comment_end: str = ""

    def stops(self) -> tuple[str, ...]:
        """Return the stop strings of a completion: a blank line, or an unindented comment or keyword."""
        starts = [f"{keyword} " if keyword[-1].isalpha() else keyword for keyword in self.keywords.split()]
        return tuple(f"\n{start}" for start in ("\n", "\r\n", self.comment, *starts) if start)

    def commented(self, text: str) -> str:
        """Return the text with each line turned into a comment."""
        if self.comment_end:
            text = text.replace(self.comment_end, " ".join(self.comment_end))
        lines = (f"{self.comment or '//'} {line} {self.comment_end}" for line in text.splitlines())
        return "".join(line.rstrip() + "\n" for line in lines)


_SCRIPT = "async class const export function import let var"
_C = "#define #include enum extern static struct typedef union void"

# Each key lists, separated by spaces, the names that VS Code, Vim and IntelliJ use for the languages.
_LANGUAGES = {
    "python": Language("#", "async class def from import @"),
    "rust": Language("//", "async const enum extern fn impl mod pub static struct trait type use #["),
    "javascript javascriptreact": Language("//", _SCRIPT),
    "typescript typescriptreact": Language("//", f"{_SCRIPT} abstract declare enum interface namespace type"),
    "go": Language("//", "const func import package type var"),
    "java groovy": Language("//", "abstract class enum final import interface package public record @"),
    "kotlin": Language("//", "class data enum fun import interface object package private sealed val var @"),
    "scala": Language("//", "case class def import object package sealed trait val"),
    "c objective-c objc": Language("//", _C),
    "cpp cuda cuda-cpp objective-cpp": Language("//", f"{_C} class namespace template using"),
    "csharp cs": Language("//", "class enum interface internal namespace public record struct using"),
    "swift": Language("//", "class enum extension func import protocol public struct"),
    "dart": Language("//", "abstract class enum extension import mixin typedef void"),
    "php": Language("//", "abstract class final function interface namespace trait use"),
    "zig": Language("//", "const fn pub test var"),
    "solidity": Language("//", "contract import interface library pragma"),
    "ruby": Language("#", "class def module require require_relative"),
    "perl": Language("#", "package sub use"),
    "elixir": Language("#", "defimpl defmodule defprotocol"),
    "julia": Language("#", "function import macro module struct using"),
    "shellscript sh bash zsh powershell": Language("#", "function"),
    "terraform hcl": Language("#", "data module output provider resource variable"),
    "r yaml toml dockerfile makefile make cmake nix graphql": Language("#"),
    "lua": Language("--", "function"),
    "haskell elm": Language("--", "class data import instance module newtype type"),
    "sql": Language("--"),
    "erlang latex tex matlab": Language("%"),
    "clojure lisp scheme": Language(";", "(def"),
    "vim": Language('"', "function function!"),
    "ocaml": Language("(*", "let module open type", "*)"),
    "css scss less": Language("/*", "", "*/"),
    "html xml markdown vue svelte": Language("<!--", "", "-->"),
}
_BY_NAME = {name: language for names, language in _LANGUAGES.items() for name in names.split()}


def language_named(name: str) -> Language:
    return _BY_NAME.get(name, Language())
