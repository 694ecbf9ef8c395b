"""The commands `generate`, `chat` and `gateway`."""

import argparse
import contextlib
import json
import os
import signal
import sys
from typing import Any

from dllm_client.client import DEFAULT_MODEL, DEFAULT_URL
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.results import ResultFile
from dllm_client.commands.batch.run import Batch
from dllm_client.commands.batch.tasks import Options
from dllm_client.commands.target import Target, remote_target
from dllm_client.commands.terminal import show
from dllm_client.commands.watch import watch
from dllm_client.gateway.access import Access, add_access_flags
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.requests import Prompt, own_inputs

FLAG_PARAMETERS = {"max_tokens": int, "temperature": float, "top_p": float, "seed": int}


def add_client_commands(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
) -> list[argparse.ArgumentParser]:
    generate = commands.add_parser(
        "generate", help="answer a prompt, or a file of them", allow_abbrev=False
    )
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="A chat message, or - for standard input.")
    source.add_argument(
        "--input", metavar="FILE", help="Text, JSON, CSV or TSV, or - for standard input."
    )
    generate.add_argument(
        "--output", metavar="FILE", help="Results, as JSON Lines (standard output)."
    )
    generate.add_argument(
        "--extra",
        action="append",
        default=[],
        metavar="KEY",
        help="A key or column that is your data, though named as a parameter; may be repeated.",
    )
    generate.add_argument("--concurrency", type=int, help="Lines at once (32 for a server).")
    generate.add_argument("--watch", action="store_true", help="Show each block as it settles.")
    generate.add_argument("--raw", action="store_true", help="Apply no chat template.")
    generate.add_argument(
        "--image", action="append", metavar="FILE", help="A picture to show; may be repeated."
    )
    generate.set_defaults(run=_generate)
    chat = commands.add_parser("chat", help="hold a conversation", allow_abbrev=False)
    chat.set_defaults(run=_chat)
    for parser in (generate, chat):
        parser.set_defaults(open_target=remote_target)
        parser.add_argument("--url", help=f"grpc:// or http:// ({DEFAULT_URL}).")
        parser.add_argument("--name", help=f"The model's name on that server ({DEFAULT_MODEL}).")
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
    return [generate, chat]


def add_gateway_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    gateway = commands.add_parser(
        "gateway", help="serve OpenAI's API for a running Triton", allow_abbrev=False
    )
    gateway.add_argument("--url", default=DEFAULT_URL, help=f"Triton's address ({DEFAULT_URL}).")
    gateway.add_argument("--host", default="127.0.0.1", help="(127.0.0.1)")
    gateway.add_argument("--port", "--openai-port", type=port_number, default=8080, help="(8080)")
    name = os.environ.get("DLLM_SERVED_MODEL_NAME") or os.environ.get("DLLM_MODEL") or "dllm"
    gateway.add_argument("--served-model-name", default=name, help="What to call the model dllm.")
    add_access_flags(gateway)
    gateway.set_defaults(run=_gateway)


def port_number(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _gateway(args: argparse.Namespace) -> None:
    from dllm_client.gateway.app import make_server

    names = {DEFAULT_MODEL: args.served_model_name}
    server = make_server(args.url, names, Access.of(args), args.host, args.port)
    # uvicorn drains on SIGTERM, and then raises the signal again for this handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    print(f"dllm-triton gateway: {args.host} port {args.port}, for {args.url}", flush=True)
    server.run()


def _generate(args: argparse.Namespace) -> int:
    if args.raw and args.system:
        raise InvalidRequest("--system needs the chat template, which --raw turns off")
    if (args.output or args.extra) and not args.input:
        raise InvalidRequest(f"{'--output' if args.output else '--extra'} needs --input")
    if args.input and args.watch:
        raise InvalidRequest("--watch shows one answer, so it can't go with --input")
    if args.concurrency is not None and args.concurrency < 1:
        raise InvalidRequest(f"--concurrency is {args.concurrency}: it must be at least 1")

    def to_prompt(text: str) -> Prompt:
        return text if args.raw else [*_opening(args), {"role": "user", "content": text}]

    parameters = _parameters(args) | ({"images": args.image} if args.image else {})
    if args.input:
        options = Options(to_prompt, parameters, frozenset(args.extra))
        with (results := ResultFile(args.output or "-")).locked():
            batch = Batch(read_lines(args.input), results, options)
            with args.open_target(args) as target:
                return int(batch.run(target, args.concurrency or target.concurrency) > 0)
    text = sys.stdin.read().removesuffix("\n") if args.prompt == "-" else args.prompt
    with args.open_target(args) as target:
        _answer(target, to_prompt(text), parameters, watched=args.watch)
    return 0


def _chat(args: argparse.Namespace) -> int:
    messages, interactive, failed = _opening(args), sys.stdin.isatty(), False
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")
    with args.open_target(args) as target:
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
                    answer = _answer(target, [*messages, question], _parameters(args))
                    messages += [question, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print()
                except InvalidRequest as error:
                    print(f"dllm-triton: {error}", file=sys.stderr)
                    failed = True


def _answer(
    target: Target, prompt: Prompt, parameters: dict[str, Any], watched: bool = False
) -> str:
    if parameters.get("n", 1) != 1:
        raise InvalidRequest(f"n is {parameters['n']}: this command shows one answer")
    answer = ""
    with contextlib.closing(target.send(own_inputs(prompt, parameters, watched))) as chunks:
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
