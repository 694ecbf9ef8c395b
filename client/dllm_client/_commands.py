"""`dllm-triton generate` and `dllm-triton chat`."""

import argparse
import contextlib
import json
import sys
from typing import Any

from dllm_client._client import DEFAULT_URL, Client
from dllm_client._errors import InvalidRequest
from dllm_client._terminal import show
from dllm_client._wire import Prompt

FLAG_PARAMETERS = {"max_tokens": int, "temperature": float, "top_p": float, "seed": int}


def add_client_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    generate = commands.add_parser("generate", help="answer one prompt", allow_abbrev=False)
    generate.add_argument("prompt", help="A chat message, or - to read it from standard input.")
    generate.add_argument("--raw", action="store_true", help="Apply no chat template.")
    generate.set_defaults(run=_generate)
    chat = commands.add_parser("chat", help="hold a conversation", allow_abbrev=False)
    chat.set_defaults(run=_chat)
    for parser in (generate, chat):
        parser.add_argument(
            "--url", default=DEFAULT_URL, help=f"grpc:// or http:// ({DEFAULT_URL})."
        )
        parser.add_argument("--system", help="A system message.")
        for name, kind in FLAG_PARAMETERS.items():
            parser.add_argument("--" + name.replace("_", "-"), type=kind)
        parser.add_argument("--stop", action="append", help="A stop string; may be repeated.")
        parser.add_argument(
            "-p",
            "--parameter",
            action="append",
            default=[],
            type=_key_and_value,
            metavar="KEY=VALUE",
            help="Any other sampling parameter; the value is JSON, or else text.",
        )


def _generate(args: argparse.Namespace) -> None:
    if args.raw and args.system:
        raise InvalidRequest("--system needs the chat template, which --raw turns off")
    text = sys.stdin.read().removesuffix("\n") if args.prompt == "-" else args.prompt
    with Client(args.url) as client:
        prompt = text if args.raw else [*_opening(args), {"role": "user", "content": text}]
        _answer(client, prompt, _parameters(args))


def _chat(args: argparse.Namespace) -> int:
    messages, interactive, failed = _opening(args), sys.stdin.isatty(), False
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")
    with Client(args.url) as client:
        while True:
            try:
                line = input("> " if interactive else "").strip()
            except EOFError:
                return int(failed and not interactive)
            if line == "/clear":
                messages = _opening(args)
            elif line:
                question = {"role": "user", "content": line}
                try:
                    answer = _answer(client, [*messages, question], _parameters(args))
                    messages += [question, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print()
                except InvalidRequest as error:
                    print(f"dllm-triton: {error}", file=sys.stderr)
                    failed = True


def _answer(client: Client, prompt: Prompt, parameters: dict[str, Any]) -> str:
    if parameters.get("n", 1) != 1:
        raise InvalidRequest(f"n is {parameters['n']}: this command shows one answer")
    answer = ""
    with contextlib.closing(client.stream(prompt, **parameters)) as chunks:
        for chunk in chunks:
            show(chunk.text)
            answer += chunk.text
    show("\n")
    return answer


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def _parameters(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: getattr(args, name) for name in [*FLAG_PARAMETERS, "stop"]}
    return dict(args.parameter) | {
        name: value for name, value in flags.items() if value is not None
    }


def _key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
