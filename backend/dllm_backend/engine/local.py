"""What a client's transport does, for an engine in this process. `LLM` and the commands use it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from dllm_backend.collector import collector_paused
from dllm_backend.engine.engine import Engine
from dllm_backend.errors import InvalidRequest, RequestError
from dllm_backend.logs import Trace
from dllm_backend.outputs.results import ResultWriter
from dllm_backend.request import OutgoingMessage, Output, Request
from dllm_backend.scheduler.requests import refusal
from dllm_backend.settings import Settings
from dllm_backend.validation import check_depth
from dllm_client.protocol import errors
from dllm_client.protocol.requests import Inputs, is_lookup
from dllm_client.protocol.results import Completion
from dllm_client.protocol.tensors import JSON_INPUTS

if TYPE_CHECKING:
    from dllm_backend.inputs.prompts import PromptContext

Call = tuple[Request, Trace]


class LocalClient:
    def __init__(self, settings: Settings) -> None:
        with collector_paused():
            from dllm_backend.engine import loading

        self.worker, self._builder = loading.load(settings)
        self.engine = Engine.local(self.worker, settings)
        self.results = ResultWriter(self._builder.tokenizer.token_bytes.bytes_of)
        self._name = settings.served_model_name or settings.model or "dllm"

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

        request_id = self.engine.submit(request, deliver)
        self.engine.start()
        try:
            while (message := await arrived.get()).type == "stream":
                yield self.results.completion(_read(message, trace))
            yield self.results.completion(_read(message, trace))
        finally:
            self.engine.scheduler.abort(request_id)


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
