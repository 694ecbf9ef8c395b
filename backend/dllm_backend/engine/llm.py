"""`LLM`: the engine in this process, with the client's calls and results."""

import asyncio
import json
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self

from pydantic_core import to_jsonable_python

from dllm_backend.collector import collector_paused
from dllm_backend.engine.engine import Engine
from dllm_backend.errors import InvalidRequest, RequestError, StartupError
from dllm_backend.logs import Trace, start_logging
from dllm_backend.outputs.results import ResultWriter
from dllm_backend.request import OutgoingMessage, Output, Request
from dllm_backend.scheduler.requests import refusal
from dllm_backend.settings import Settings
from dllm_backend.validation import check_depth, parse_fields
from dllm_client import DllmError, Unavailable
from dllm_client.client import EmbeddingInput
from dllm_client.commands.terminal import progress_bar
from dllm_client.protocol import errors
from dllm_client.protocol.limits import EMBEDDING_INPUTS
from dllm_client.protocol.requests import (
    DESCRIBE,
    Inputs,
    OwnPrompt,
    as_python,
    is_lookup,
    own_embedding_inputs,
    own_inputs,
)
from dllm_client.protocol.results import Completion, join
from dllm_client.protocol.tensors import JSON_INPUTS

if TYPE_CHECKING:
    from dllm_backend.engine.admin import Admin
    from dllm_backend.inputs.prompts import PromptContext

CLOSE_S = 10  # for the worker to free its memory. One that is stuck never will.
Call = tuple[Request, Trace]
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class LLM:
    """Keyword arguments are the server's settings. Safe to share between threads.

    A call takes what `dllm_client.Client` takes, and returns and raises what it does. Ctrl-C
    cancels the call's requests, and leaves the engine ready for the next.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        parsed = read_settings(model, settings)
        if parsed.model_fields_set & {"log_level", "log_requests"}:  # else the program's own rules
            start_logging(parsed.log_level, requests=parsed.log_requests)
        self._client: LocalClient | None = LocalClient(parsed)
        self._stop = weakref.finalize(self, _stop_if_ours, self._client.engine, os.getpid())
        self._pid = os.getpid()

    def generate(self, prompts: Iterable[OwnPrompt], /, **parameters: Any) -> list[Completion]:
        """One result for each prompt, in order. A bad prompt is named before any work is done."""
        client = self._open()
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        first = as_python(prompts[0], 0) if prompts else None
        if isinstance(first, int) or (isinstance(first, Mapping) and "role" in first):
            raise errors.InvalidRequest("generate takes a list of prompts; put this one in a list")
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
        self, prompt: OwnPrompt, /, *, canvas: bool = False, **parameters: Any
    ) -> Generator[Completion]:
        """Yields each finished block. Closing or dropping the generator cancels the request."""
        with closing(self._open().send(own_inputs(prompt, parameters, canvas))) as chunks:
            for chunk in chunks:
                yield chunk
                self._refuse_if_forked()

    def embed(self, texts: EmbeddingInput, /, **parameters: Any) -> list[list[float]]:
        """One unit vector for each text or list of token ids."""
        client = self._open()
        parts = _parts(as_python(texts))
        calls = (client.prepare(own_embedding_inputs(part, parameters)) for part in parts)
        outputs = (output for call in calls for _, output in client.outputs([call]))
        return [sample.embedding or [] for output in outputs for sample in output.samples]

    def update_weights(self, source: Weights, version: str | int | None = None) -> str:
        """From a folder, or from (name, tensor) pairs. Open requests finish on the old weights.

        Returns the version that results now carry: yours, or else the number of updates.
        """
        with _as_the_clients_error():
            return self._open().admin.update_weights(source, as_python(version))

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """It replaces any adapter of that name."""
        path = os.fspath(path)
        self._call("load_lora_adapter", lora_name=name, lora_path=path, load_inplace=True)

    def unload_lora(self, name: str) -> None:
        self._call("unload_lora_adapter", lora_name=name)

    def sleep(self) -> None:
        """Once open requests have finished, frees the KV pool, and on a GPU the weights' memory."""
        self._call("sleep", mode="wait")

    def wake_up(self) -> None:
        self._call("wake_up")

    def reset_prefix_cache(self) -> None:
        self._call("reset_prefix_cache")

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

    def _call(self, name: str, **fields: object) -> None:
        with _as_the_clients_error():
            self._open().admin.call({"call": name, **fields})

    def _open(self) -> "LocalClient":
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


def read_settings(model: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> Settings:
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in {"model": model, **settings}.items()
    }
    try:
        return parse_fields(Settings, values, "setting")
    except ValueError as error:
        raise StartupError(str(error)) from None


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


class LocalClient:
    """What a client's transport does, for `LLM` and for the commands that run a model."""

    def __init__(self, settings: Settings) -> None:
        with collector_paused():
            from dllm_backend.engine import admin, loading

        self.worker, self._builder = loading.load(settings)
        self.engine = Engine.local(self.worker, settings)
        self._admin = admin.Admin(self.engine.scheduler, self._builder)
        self.results = ResultWriter(self._builder.tokenizer.token_bytes.bytes_of)
        self._name = settings.served_model_name or settings.model or "dllm"

    @property
    def admin(self) -> "Admin":
        self.engine.start()  # its calls wait for the scheduler
        return self._admin

    def describe(self) -> dict[str, Any]:
        """The model's algorithms and parameters, and what it takes."""
        (sample,) = self._builder.look_up({"sampling_parameters": {DESCRIBE: True}}).samples
        return dict(json.loads(sample.text))

    def check(self, inputs: Inputs) -> "PromptContext | None":
        """Raises what `prepare` would. Returns the tokenized prompt, unless it has images."""
        with _as_the_clients_error():
            plain = _plain(inputs)
            context = self._builder.tokenize(plain)
            self._builder.build(plain, context)
        return None if context.images else context

    def prepare(self, inputs: Inputs, context: "PromptContext | None" = None) -> Call:
        """Validates and tokenizes, on the caller's thread."""
        with _as_the_clients_error():
            request = self._builder.build(_plain(inputs), context)
        return request, Trace(self._name, inputs.get("id", ""))

    def outputs(
        self,
        calls: Iterable[Call],
        naming: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> Generator[tuple[int, Output]]:
        """Each with its call's index. A request's errors are raised inside `naming(index)`."""
        traces: dict[int, Trace] = {}

        def requests() -> Iterator[Request]:
            for index, (request, trace) in enumerate(calls):
                traces[index] = trace
                yield request

        with _as_the_clients_error(), closing(self.engine.messages(requests())) as messages:
            for index, message in messages:
                trace = traces[index] if message.type == "stream" else traces.pop(index)
                with naming(index):
                    output = _read(message, trace)
                yield index, output

    def send(self, inputs: Inputs) -> Generator[Completion]:
        with closing(self.outputs([self.prepare(inputs)])) as outputs:
            for _, output in outputs:
                yield self.results.completion(output)

    async def send_async(self, inputs: Inputs) -> AsyncGenerator[Completion]:
        if is_lookup(inputs):
            with _as_the_clients_error():
                output = self._builder.look_up(inputs)
            yield self.results.completion(output)
            return
        request, trace = self.prepare(inputs)
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[OutgoingMessage] = asyncio.Queue()

        def deliver(message: OutgoingMessage) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(arrived.put_nowait, message)

        request_id = self.engine.router.new_id()
        try:
            self.engine.submit(request_id, request, deliver)
            self.engine.start()
            while (message := await arrived.get()).type == "stream":
                yield self.results.completion(_read(message, trace))
            yield self.results.completion(_read(message, trace))
        finally:
            self.engine.cancel(request_id)


def _plain(inputs: Inputs) -> dict[str, Any]:
    """A copy with only JSON's types, as a server would get it. A tuple becomes a list."""
    plain: dict[str, Any] = dict(inputs)
    for name in plain.keys() & JSON_INPUTS:
        try:
            plain[name] = to_jsonable_python(plain[name])
        except ValueError as error:
            raise InvalidRequest(f"the request can't be written as JSON: {error}") from None
        check_depth(plain[name], name)
    return plain


def _read(message: OutgoingMessage, trace: Trace) -> Output:
    trace.note(message)
    if message.type == "error":
        raise _clients_error(message.data)
    output: Output = message.data
    return output


@contextmanager
def _as_the_clients_error() -> Iterator[None]:
    try:
        yield
    except (RequestError, ValueError) as error:
        raise _clients_error(refusal(error)) from None


def _clients_error(error: RequestError) -> errors.DllmError:
    kind = errors.InvalidRequest if error.code == "INVALID_ARG" else errors.ServerError
    return errors.error_for(str(error), kind)
