"""The commands that talk to a running server: `generate`, `chat` and `gateway`."""

import argparse
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from dllm_client._batch import Batch
from dllm_client._client import DEFAULT_URL, Client, send
from dllm_client._errors import InvalidRequest
from dllm_client._gateway.access import Access, add_access_flags
from dllm_client._terminal import show
from dllm_client._watch import watch
from dllm_client._wire import Prompt, own_inputs

FLAG_PARAMETERS = {"max_tokens": int, "temperature": float, "top_p": float, "seed": int}


def add_client_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    generate = commands.add_parser("generate", help="answer one prompt", allow_abbrev=False)
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="A chat message, or - for standard input.")
    source.add_argument("--input", type=Path, metavar="FILE", help="Prompts, one a line.")
    generate.add_argument("--output", type=Path, metavar="FILE", help="Results, as JSON Lines.")
    generate.add_argument("--concurrency", type=int, default=32, help="Lines at once (32).")
    generate.add_argument("--watch", action="store_true", help="Show each block as it settles.")
    generate.add_argument("--raw", action="store_true", help="Apply no chat template.")
    generate.add_argument(
        "--image", action="append", metavar="FILE", help="A picture to show; may be repeated."
    )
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


def add_gateway_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    gateway = commands.add_parser(
        "gateway", help="serve OpenAI's API for a running Triton", allow_abbrev=False
    )
    gateway.add_argument("--url", default=DEFAULT_URL, help=f"Triton's address ({DEFAULT_URL}).")
    gateway.add_argument("--host", default="127.0.0.1", help="(127.0.0.1)")
    gateway.add_argument("--port", "--openai-port", type=port_number, default=8080, help="(8080)")
    name = os.environ.get("DLLM_SERVED_MODEL_NAME") or os.environ.get("DLLM_MODEL") or "dllm"
    gateway.add_argument("--served-model-name", default=name, help="The name to report.")
    add_access_flags(gateway)
    gateway.set_defaults(run=_gateway)


def port_number(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _gateway(args: argparse.Namespace) -> None:
    from dllm_client._gateway.app import make_server

    server = make_server(args.url, args.served_model_name, Access.of(args), args.host, args.port)
    # uvicorn drains on SIGTERM, and then raises the signal again for this handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    print(f"dllm-triton gateway: {args.host} port {args.port}, for {args.url}", flush=True)
    server.run()


def _generate(args: argparse.Namespace) -> int:
    if args.raw and args.system:
        raise InvalidRequest("--system needs the chat template, which --raw turns off")
    if bool(args.input) != bool(args.output) or (args.input and args.watch):
        raise InvalidRequest("--input and --output go together, and not with --watch")
    if args.concurrency < 1:
        raise InvalidRequest(f"--concurrency is {args.concurrency}: it must be at least 1")

    def to_prompt(text: str) -> Prompt:
        return text if args.raw else [*_opening(args), {"role": "user", "content": text}]

    parameters = _parameters(args) | ({"images": args.image} if args.image else {})
    if args.input:
        batch = Batch(args.url, to_prompt, parameters, args.concurrency)
        return int(batch.run(args.input, args.output) > 0)
    text = sys.stdin.read().removesuffix("\n") if args.prompt == "-" else args.prompt
    with Client(args.url) as client:
        _answer(client, to_prompt(text), parameters, watched=args.watch)
    return 0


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


def _answer(
    client: Client, prompt: Prompt, parameters: dict[str, Any], watched: bool = False
) -> str:
    if parameters.get("n", 1) != 1:
        raise InvalidRequest(f"n is {parameters['n']}: this command shows one answer")
    answer = ""
    with contextlib.closing(send(client, own_inputs(prompt, parameters, watched))) as chunks:
        if watched:
            return watch(chunks)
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
