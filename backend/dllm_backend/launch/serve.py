"""`dllm-triton serve`: start tritonserver and the gateway, and say when they are ready."""

import argparse
import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dllm_backend.control import Controls
from dllm_backend.errors import StartupError
from dllm_backend.launch.endpoints import Addresses, access_arguments
from dllm_backend.launch.supervisor import EXIT_PATIENCE_S, Supervisor, longest, say
from dllm_backend.launch.tracing import share_collector
from dllm_backend.launch.tritonserver import TritonProcess, find_tritonserver
from dllm_backend.repository import (
    DEFAULT_NAME,
    SYNC_SUFFIX,
    load_model_settings,
    settings_files,
    write_repository,
)
from dllm_backend.settings import VARIABLE_PREFIX, Settings
from dllm_backend.wire.credentials import ADMIN_DIGEST_VARIABLE, DIGESTS_VARIABLE, SECRET_VARIABLE
from dllm_client.commands.terminal import harmless
from dllm_client.gateway.access import Access
from dllm_client.gateway.open_files import raise_file_limit
from dllm_client.protocol.keys import ADMIN_KEY_VARIABLE, KEY_PARAMETER, KEY_VARIABLE, digest
from dllm_client.transports.address import is_loopback

TRITON_ENDPOINTS = ("http", "grpc", "metrics")
REAL_MODEL = "JetLM/SDAR-1.7B-Chat"
# Triton says these at each start where it finds no GPU or driver, though it needs none.
ABOUT_GPUS = re.compile(r"^[EW]\d.*(CudaDriverHelper|CUDA driver|CUDA-capable|pinned).*\n", re.M)

Models = dict[str, Settings]  # by the name in the repository


def serve(
    source: Settings | Path,
    addresses: Addresses,
    triton_arguments: list[str],
    access: Access,
    open_apis: list[str],
) -> None:
    """Serves one model with these settings, or the repository in this folder."""
    addresses.check_free()
    raise_file_limit()
    triton_arguments = [*share_collector(triton_arguments), *triton_arguments]
    with tempfile.TemporaryDirectory(prefix="dllm_triton_") as folder:
        scratch = Path(folder)
        controls = Controls(scratch)
        server = find_tritonserver(scratch)
        if isinstance(source, Path):
            repository, models = source.absolute(), _models_in(source)
            if access.api_keys:
                _refuse_unguarded(source, models)
        else:
            repository, models = scratch / "models", {DEFAULT_NAME: source}
            write_repository(repository, source)
            controls.origins.send(json.dumps(source._origins))
            # The variables are in model.json by now, where flags have overruled them.
            for name in [name for name in server.environment if name.startswith(VARIABLE_PREFIX)]:
                del server.environment[name]
        for name in (KEY_VARIABLE, ADMIN_KEY_VARIABLE):
            server.environment.pop(name, None)
        admin_key = access.admin_key
        server.environment[ADMIN_DIGEST_VARIABLE] = digest(admin_key) if admin_key else ""
        server.environment[DIGESTS_VARIABLE] = " ".join(map(digest, access.api_keys))
        server.environment[SECRET_VARIABLE] = secrets.token_hex(16)
        if server.from_wheel and not is_loopback(addresses.host):
            say(
                f"warning: this tritonserver is an old build, unfit to listen on {addresses.host}. "
                "Use a current tritonserver image, or a proxy in front that caps request bodies."
            )
        names = _public_names(models)
        has_tls = _has_grpc_tls(triton_arguments)
        restrictions = access_arguments(access.api_keys, open_apis, triton_arguments)
        arguments = [*_arguments(repository, models, addresses), *restrictions, *triton_arguments]
        signals: list[int] = []
        for number in _stop_signals():
            signal.signal(number, lambda number, _: signals.append(number))
        with contextlib.closing(TritonProcess(server, arguments, scratch)) as triton:
            supervisor = Supervisor(triton, controls, signals)
            if supervisor.wait_until_ready(addresses):
                sys.stderr.write(ABOUT_GPUS.sub("", triton.read_log()))
                with _gateway(names, addresses, access, has_tls):
                    message = _ready_message(models, controls, addresses, access, has_tls)
                    print(harmless(message), flush=True)
                    supervisor.watch(addresses, models.values())


def _models_in(repository: Path) -> Models:
    if not (files := settings_files(repository)):
        raise StartupError(f"{repository} holds no model that `dllm-triton export` wrote")
    return {name: load_model_settings(file) for name, file in files.items()}


def _refuse_unguarded(repository: Path, models: Models) -> None:
    ours = {name + end for name in models for end in ("", SYNC_SUFFIX)}
    for folder in sorted(repository.glob("[!.]*")):
        if folder.name not in ours and any(folder.glob("[0-9]*/")):
            raise StartupError(
                f"an API key can't guard {folder}, which `dllm-triton export` did not write; "
                "serve it from another repository"
            )


def _public_names(models: Models) -> dict[str, str]:
    """What the gateway calls each model."""
    names = {
        name: own.served_model_name or (own.model if name == DEFAULT_NAME else None) or name
        for name, own in models.items()
    }
    for name, public in names.items():
        for other in names.keys() - {name}:
            if public in (other, names[other]):
                raise StartupError(
                    f"{name} and {other} are both called {public!r}; change a served_model_name"
                )
    return names


def _arguments(repository: Path, models: Models, addresses: Addresses) -> list[str]:
    waits_s = [longest(models.values(), name) for name in ("shutdown_delay", "shutdown_grace")]
    return [
        f"--model-repository={repository}",
        "--disable-auto-complete-config",
        "--log-info=false",
        # With several models, one that fails to load must not make the whole server unready.
        f"--strict-readiness={str(len(models) == 1).lower()}",
        f"--exit-timeout-secs={int(sum(waits_s) + EXIT_PATIENCE_S) + 1}",
        *(f"--{endpoint}-address={addresses.host}" for endpoint in TRITON_ENDPOINTS),
        *(f"--{endpoint}-port={addresses.ports[endpoint]}" for endpoint in TRITON_ENDPOINTS),
        *_gpu_arguments(),
    ]


def _gpu_arguments(devices: Path = Path("/dev")) -> list[str]:
    """No tensor that Triton carries is on a GPU, yet it would take memory on every card."""
    cards = range(len(list(devices.glob("nvidia[0-9]*"))))
    return [
        "--pinned-memory-pool-byte-size=0",
        *(f"--cuda-memory-pool-byte-size={card}:0" for card in cards),
        *([] if cards else ["--allow-gpu-metrics=false"]),
    ]


def _has_grpc_tls(triton_arguments: list[str]) -> bool:
    parser = argparse.ArgumentParser("tritonserver", add_help=False, allow_abbrev=False)
    parser.add_argument("--grpc-use-ssl", "--grpc-use-ssl-mutual", action="append", default=[])
    values = parser.parse_known_args(triton_arguments)[0].grpc_use_ssl
    return any(value.lower() in ("1", "true", "on") for value in values)


def _stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if is_under_nohup else [signal.SIGHUP])]


@contextlib.contextmanager
def _gateway(
    names: dict[str, str], addresses: Addresses, access: Access, has_tls: bool
) -> Iterator[None]:
    if "openai" not in addresses.ports:
        yield
        return
    from dllm_client.gateway.app import make_server

    port = addresses.ports["openai"]
    os.environ["no_grpc_proxy"] = addresses.host  # noqa: SIM112  (gRPC reads it in lower case)
    # A certificate is for the server's public name, and we may have none to show in return.
    # Triton's HTTP port has no TLS, and these calls don't leave the machine.
    url = f"http://{addresses.local('http')}" if has_tls else addresses.local("grpc")
    os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), addresses.host]))
    metrics = f"http://{addresses.local('metrics')}/metrics"
    server = make_server(url, names, access, addresses.host, port, grace_s=1, metrics_url=metrics)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise StartupError(f"the OpenAI gateway could not start on port {port}")
        time.sleep(0.01)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _ready_message(
    models: Models, controls: Controls, addresses: Addresses, access: Access, has_tls: bool
) -> str:
    first, settings = next(iter(models.items()))
    is_toy = settings.model is None
    messages = [{"role": "user", "content": "spell 1207" if is_toy else "Hello!"}]
    key = {KEY_PARAMETER: "YOUR KEY"} if access.api_keys else {}
    chats = first not in [model.cannot_chat.text() for model in controls.models()]
    prompt = {"messages": json.dumps(messages)} if chats else {"text_input": "Paris is the"}
    body = shlex.quote(json.dumps(prompt | key))
    is_usual = list(models) == [DEFAULT_NAME]
    served = settings.model or "the bundled model" if is_usual else ", ".join(models)
    lines = [
        f"dllm-triton ready: {served} on http://{addresses.local('http')} and "
        f"{'grpcs' if has_tls else 'grpc'}://{addresses.local('grpc')}",
        f"  curl -s {addresses.local('http')}/v2/models/{first}/generate -d {body}",
    ]
    if "openai" in addresses.ports:
        scheme = "https" if access.tls_cert else "http"
        lines.append(f"Watch it write at {scheme}://{addresses.local('openai')}/")
        lines.append(f"OpenAI's API is at {scheme}://{addresses.local('openai')}/v1")
    if is_toy and is_usual:
        lines += [
            'The bundled model is a toy. It knows "spell 1207", "sort d a c" and "parity 12 7".',
            f"For a real one: dllm-triton serve {REAL_MODEL}",
        ]
    return "\n".join(lines)
