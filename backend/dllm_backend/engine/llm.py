"""`LLM`: the engine in this process, with the client's calls and results."""

import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from typing import Any, Self

from dllm_backend.engine.driver import Session
from dllm_backend.engine.local import LocalEngine
from dllm_backend.errors import StartupError
from dllm_backend.logs import start_logging
from dllm_backend.settings import Settings
from dllm_backend.validation import parse_fields
from dllm_client import Completion, DllmError, Unavailable
from dllm_client.client import EmbeddingInput, as_vectors
from dllm_client.commands.progress import progress_bar
from dllm_client.protocol.limits import EMBEDDING_INPUTS, INPUT_BYTES
from dllm_client.protocol.results import join
from dllm_client.protocol.tensors import Prompt, embedding_inputs, own_inputs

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
        self._engine: LocalEngine | None = LocalEngine(parsed)
        self._stop = weakref.finalize(self, _stop_if_ours, self._engine.session, os.getpid())
        self._pid = os.getpid()

    def generate(self, prompts: Iterable[Prompt], /, **parameters: Any) -> list[Completion]:
        """One result for each prompt, in order. A bad prompt is named before any work is done."""
        engine, prompts = self._open(), [prompts] if isinstance(prompts, str) else list(prompts)
        if len(prompts) > engine.session.window:  # or it would be found hours into the run
            with progress_bar("checking", len(prompts)) as advance:
                for index, prompt in enumerate(prompts):
                    with _naming(index):
                        engine.prepare(own_inputs(prompt, parameters))
                    advance()
        inputs = (own_inputs(prompt, parameters) for prompt in prompts)
        results: list[Any] = [[] for _ in prompts]  # the chunks so far, and then their sum
        with (
            progress_bar("generating", len(prompts)) as advance,
            closing(engine.chunks(inputs, _naming)) as chunks,
        ):
            for index, chunk in chunks:
                results[index].append(chunk)
                if chunk.stats:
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
        return [
            vector
            for part in _parts(texts)
            for vector in as_vectors(list(self._open().send(embedding_inputs(part, parameters))))
        ]

    def close(self) -> None:
        """Frees the model's memory."""
        if self._pid != os.getpid() or not (engine := self._engine):
            return
        self._engine, worker = None, engine.worker
        self._stop()
        engine.session.close()
        del engine
        futures.wait([worker.free()], CLOSE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> LocalEngine:
        self._refuse_if_forked()
        if not self._engine:
            raise Unavailable("shutting_down: the engine has been closed")
        return self._engine

    def _refuse_if_forked(self) -> None:
        if self._pid != os.getpid():
            raise Unavailable(
                "engine_down: this LLM came through a fork, which leaves its threads behind; "
                "make the LLM in the child process"
            )


def _stop_if_ours(session: Session, pid: int) -> None:
    """After a fork, a thread that is gone may hold the session's locks."""
    if pid == os.getpid():
        session.stop()


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except DllmError as error:
        # Last, since callers go by the start of a message.
        raise type(error)(f"{error} (in prompts[{index}])") from None


def _parts(texts: EmbeddingInput) -> Iterator[object]:
    """Each within the limits on one request."""
    if not isinstance(texts, list | tuple) or not texts or isinstance(texts[0], int):
        yield texts
        return
    part: list[object] = []
    size = 0
    for text in texts:
        size += (own := len(ascii(text)))
        if part and (len(part) == EMBEDDING_INPUTS or size > INPUT_BYTES // 4):
            yield part
            part, size = [], own
        part.append(text)
    yield part
