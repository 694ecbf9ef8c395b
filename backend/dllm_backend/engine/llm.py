"""`LLM`: the engine in this process, with the client's calls and results."""

import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from typing import Any, Self

from dllm_backend.engine.engine import Engine
from dllm_backend.engine.local import Call, LocalClient
from dllm_backend.errors import StartupError
from dllm_backend.logs import start_logging
from dllm_backend.settings import Settings
from dllm_backend.validation import parse_fields
from dllm_client import Completion, DllmError, Unavailable
from dllm_client.client import EmbeddingInput
from dllm_client.commands.terminal import progress_bar
from dllm_client.protocol.limits import EMBEDDING_INPUTS
from dllm_client.protocol.requests import Prompt, embedding_inputs, own_inputs
from dllm_client.protocol.results import join

CLOSE_S = 10  # for the worker to free its memory. One that is stuck never will.


class LLM:
    """Keyword arguments are the server's settings. Safe to share between threads.

    A call takes what `dllm_client.Client` takes, and returns and raises what it does. Ctrl-C
    cancels the call's requests, and leaves the engine ready for the next.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **settings}.items()
        }
        try:
            parsed = parse_fields(Settings, values, "setting")
        except ValueError as error:
            raise StartupError(str(error)) from None
        if parsed.model_fields_set & {"log_level", "log_requests"}:  # else the program's own rules
            start_logging(parsed.log_level, requests=parsed.log_requests)
        self._client: LocalClient | None = LocalClient(parsed)
        self._stop = weakref.finalize(self, _stop_if_ours, self._client.engine, os.getpid())
        self._pid = os.getpid()

    def generate(self, prompts: Iterable[Prompt], /, **parameters: Any) -> list[Completion]:
        """One result for each prompt, in order. A bad prompt is named before any work is done."""
        client = self._open()
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        contexts: list[Any] = [None] * len(prompts)
        if len(prompts) > client.engine.window:  # or it would be found hours into the run
            with progress_bar("checking", len(prompts)) as advance:
                for index, prompt in enumerate(prompts):
                    with _naming(index):
                        contexts[index] = client.check(own_inputs(prompt, parameters))
                    advance()

        def prepare(index: int) -> Call:
            context, contexts[index] = contexts[index], None
            with _naming(index):
                return client.prepare(own_inputs(prompts[index], parameters), context)

        results: list[Any] = [[] for _ in prompts]  # the chunks so far, and then their sum
        with (
            progress_bar("generating", len(prompts)) as advance,
            closing(client.outputs(map(prepare, range(len(prompts))), _naming)) as outputs,
        ):
            for index, output in outputs:
                results[index].append(client.results.completion(output))
                if output.stats:
                    results[index] = join(results[index])
                    advance()
        return results

    def stream(
        self, prompt: Prompt, /, *, canvas: bool = False, **parameters: Any
    ) -> Generator[Completion]:
        """Yields each finished block. Closing or dropping the generator cancels the request."""
        with closing(self._open().send(own_inputs(prompt, parameters, canvas))) as chunks:
            for chunk in chunks:
                yield chunk
                self._refuse_if_forked()

    def embed(self, texts: EmbeddingInput, /, **parameters: Any) -> list[list[float]]:
        """One unit vector for each text or list of token ids."""
        client = self._open()
        calls = (client.prepare(embedding_inputs(part, parameters)) for part in _parts(texts))
        return [
            sample.embedding or []
            for call in calls
            for _, output in client.outputs([call])
            for sample in output.samples
        ]

    def close(self) -> None:
        """Frees the model's memory."""
        if self._pid != os.getpid() or not (client := self._client):
            return
        self._client = None
        worker = client.worker
        self._stop()
        client.engine.close()
        del client
        futures.wait([worker.free()], CLOSE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> LocalClient:
        self._refuse_if_forked()
        if not self._client:
            raise Unavailable("shutting_down: the engine has been closed")
        return self._client

    def _refuse_if_forked(self) -> None:
        if self._pid != os.getpid():
            raise Unavailable(
                "engine_down: this LLM came through a fork, which leaves its threads behind; "
                "make the LLM in the child process"
            )


def _stop_if_ours(engine: Engine, pid: int) -> None:
    """After a fork, a thread that is gone may hold the engine's locks."""
    if pid == os.getpid():
        engine.stop()


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except DllmError as error:
        # Last, since callers go by the start of a message.
        raise type(error)(f"{error} (in prompts[{index}])") from None


def _parts(texts: EmbeddingInput) -> list[object]:
    """Each within the limit on one request."""
    if not isinstance(texts, list | tuple) or not texts or isinstance(texts[0], int):
        return [texts]
    return [texts[i : i + EMBEDDING_INPUTS] for i in range(0, len(texts), EMBEDDING_INPUTS)]
