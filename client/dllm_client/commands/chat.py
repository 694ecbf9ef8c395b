"""`dllm-triton chat`: a conversation in the terminal."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

from dllm_client.commands.terminal import harmless, show
from dllm_client.protocol.errors import InvalidRequest, hint

Messages = list[dict[str, str]]
COMMANDS = "/help", "/set", "/clear"
HELP = """\
/set KEY=VALUE  sets a sampling parameter, such as threshold=0.8. KEY= removes it.
/set            shows those that are set.
/clear          forgets the conversation.
Ctrl-C stops an answer, and Ctrl-D leaves.
"""


class Chat:
    def __init__(
        self,
        answer: Callable[[Messages, dict[str, Any]], str],
        opening: Messages,
        parameters: dict[str, Any],
    ) -> None:
        self._answer, self._opening, self._parameters = answer, opening, parameters
        self._messages = list(opening)

    def run(self) -> int:
        """Returns the exit status."""
        interactive, failed = sys.stdin.isatty(), False
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() editing and history)
            print("/help lists the commands. Ctrl-D leaves.")
        while True:
            try:
                line = input("> " if interactive else "").strip()
            except EOFError:
                return int(failed and not interactive)
            try:
                self._take(line)
            except KeyboardInterrupt:
                print()
            except (InvalidRequest, argparse.ArgumentTypeError) as error:
                print(harmless(f"dllm-triton: {error}"), file=sys.stderr)
                failed = True

    def _take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if line == "/help":
            show(HELP)
        elif line == "/clear":
            self._messages = list(self._opening)
        elif command == "/set":
            self._set(rest.strip())
        elif line.startswith("/") and (near := hint(line, COMMANDS)):
            raise InvalidRequest(f"there is no command {line!r:.80}{near}")
        elif line:
            self._ask({"role": "user", "content": line})

    def _set(self, text: str) -> None:
        if text:
            key, value = key_and_value(text if "=" in text else text.replace(" ", "=", 1))
            changed = self._parameters | {key.strip(): value}
            self._parameters = {key: own for key, own in changed.items() if own != ""}
        show(json.dumps(self._parameters, ensure_ascii=False) + "\n")

    def _ask(self, question: dict[str, str]) -> None:
        text = self._answer([*self._messages, question], self._parameters)
        self._messages += [question, {"role": "assistant", "content": text}]


def key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
