"""Reads a chat's messages and slash commands from the terminal, until the user leaves."""

import re
import sys
from contextlib import suppress
from importlib import import_module

import click

from tabby_core.api import ApiError
from tabby_core.cli.chat.dialogue import CONTEXT_IS_FULL, Dialogue
from tabby_core.cli.chat.running import LoopThread
from tabby_core.config.entries import BOOLEANS

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)  # a path such as /etc/hosts is a message
_QUOTES = '"""'
_HELP = f"""\
/clear           Forget the conversation
/retry           Answer the last message again
/system [TEXT]   Set the system message, or remove it
/think on|off    Turn reasoning on or off
/exit            Leave, as Ctrl-D does
{_QUOTES}              Begin and end a message of several lines
Ctrl-C           Stop a reply, or discard what you have typed"""


class Repl:
    """The loop that reads a message and shows its reply. It runs on the main thread, which receives Ctrl-C."""

    def __init__(self, dialogue: Dialogue, loop: LoopThread) -> None:
        self._dialogue = dialogue
        self._note = dialogue.display.note
        self._loop = loop

    def run(self) -> None:
        with suppress(ImportError):  # Windows lacks it, and its console edits lines by itself
            import_module("readline")  # importing it gives `input` line editing and a history
        model = self._dialogue.model
        context = f", with a context of {model.context_length} tokens" if model.context_length else ""
        self._note(f"{model.name} {model.place}{context}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                self._step()
            except EOFError:
                return
            except KeyboardInterrupt:
                self._note("Stopped.")
            except ApiError as error:
                if error.code == CONTEXT_IS_FULL:
                    advice = "Send a shorter message, or start again with a larger --context-length."
                    self._note(f"This message does not fit. {error.message}\n{advice}")
                else:
                    self._note(f"Error: {error.message}\n/retry sends the message again.")

    def _step(self) -> None:
        """Read one message or command, and act on it. Ctrl-C discards what was typed, and Ctrl-D raises `EOFError`."""
        click.echo(err=True)
        try:
            line = _read_line(">>> ").strip()
            text = _read_quoted(line) if line.startswith(_QUOTES) else line
        except KeyboardInterrupt:
            return
        except EOFError:
            click.echo(err=True)  # Ctrl-D leaves the cursor after the prompt
            raise
        if command := _COMMAND.fullmatch(line):
            name, argument = command.groups(default="")
            self._obey(name.lower(), argument)
        elif text.strip():
            self._loop.run(self._dialogue.ask(text))

    def _obey(self, name: str, argument: str) -> None:
        dialogue, note = self._dialogue, self._note
        match name:
            case "exit" | "quit" | "bye":
                raise EOFError
            case "help" | "?":
                note(_HELP)
            case "clear":
                dialogue.clear()
                note("The conversation is forgotten.")
            case "retry" if dialogue.last_question:
                self._loop.run(dialogue.answer(dialogue.last_question))
            case "retry":
                note("There is no message to answer yet.")
            case "system":
                dialogue.system = argument
                note(f"The system message is {'set' if argument else 'removed'}.")
            case "think" if argument.lower() not in BOOLEANS:
                note("Write /think on or /think off.")
            case "think" if "reasoning" not in dialogue.model.capabilities:
                note(f"{dialogue.model.name} does not reason.")
            case "think":
                dialogue.thinking = BOOLEANS[argument.lower()]
                note(f"Reasoning is {'on' if dialogue.thinking else 'off'}.")
            case _:
                note(f"There is no command /{name}. /help lists them. To send it as a message, put it in {_QUOTES}.")


def _read_line(prompt: str) -> str:
    """Read a line. If the answers are redirected to a file, the prompt stays on the terminal."""
    if not sys.stdout.isatty():
        click.echo(prompt, nl=False, err=True)
        prompt = ""
    return input(prompt).encode(errors="replace").decode()  # bytes that are not text arrive as lone surrogates


def _read_quoted(first_line: str) -> str:
    lines = [first_line.removeprefix(_QUOTES)]
    while not lines[-1].rstrip().endswith(_QUOTES):
        lines.append(_read_line("... "))
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")
