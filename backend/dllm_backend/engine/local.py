"""The client's transport, without Triton: the same tensors go to an engine in this process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import dllm_client
from dllm_backend.collector import collector_paused
from dllm_backend.engine.driver import Session
from dllm_backend.errors import RequestError
from dllm_backend.logs import Trace
from dllm_backend.messages import OutgoingMessage
from dllm_backend.request import Request
from dllm_backend.scheduler.requests import refusal
from dllm_backend.settings import Settings
from dllm_backend.wire.inputs import parse_tensors, read_requested_outputs, read_tensors
from dllm_backend.wire.outputs import Renderer, TokenJson
from dllm_client import Completion
from dllm_client.protocol.errors import error_for
from dllm_client.protocol.tensors import REQUEST_ID, Inputs, as_arrays, as_values, read_chunk


@dataclass(frozen=True, slots=True)
class Call:
    request: Request
    render: Renderer
    trace: Trace

    def read(self, message: OutgoingMessage) -> Completion:
        self.trace.note(message)
        with _as_the_clients_error():
            if message.type == "error":
                raise message.data
        return read_chunk({name: as_values(x) for name, x in self.render(message.data).items()})


class LocalEngine:
    def __init__(self, settings: Settings) -> None:
        with collector_paused():
            from dllm_backend.engine import loading

        self.worker, self._build = loading.load(settings)
        self.session = Session(self.worker, self._build, settings)
        self._name = settings.served_model_name or settings.model or "dllm"
        self._tokens = TokenJson(self._build.tokenizer.token_bytes.bytes_of)

    def prepare(self, inputs: Inputs) -> Call:
        """Validates and tokenizes, on the caller's thread."""
        with _as_the_clients_error():
            wishes = read_requested_outputs(tensors := read_tensors(as_arrays(inputs)))
            request = self._build(parse_tensors(tensors, {}, wishes))
        trace = Trace(self._name, str(inputs.get(REQUEST_ID, "")))
        return Call(request, Renderer(wishes, self._tokens), trace)

    def chunks(
        self,
        inputs: Iterable[Inputs],
        naming: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> Generator[tuple[int, Completion]]:
        """Each with its request's index. A request's errors are raised inside `naming(index)`."""
        calls: dict[int, Call] = {}

        def requests() -> Iterator[Request]:
            upcoming = iter(inputs)
            for index in itertools.count():
                with naming(index):
                    if (own := next(upcoming, None)) is None:
                        return
                    calls[index] = self.prepare(own)
                yield calls[index].request

        with _as_the_clients_error(), closing(self.session.messages(requests())) as messages:
            for index, message in messages:
                call = calls[index] if message.type == "stream" else calls.pop(index)
                with naming(index):
                    chunk = call.read(message)
                yield index, chunk

    def send(self, inputs: Inputs) -> Generator[Completion]:
        with closing(self.chunks([inputs])) as chunks:
            for _, chunk in chunks:
                yield chunk

    async def send_async(self, inputs: Inputs) -> AsyncGenerator[Completion]:
        call, loop = self.prepare(inputs), asyncio.get_running_loop()
        arrived: asyncio.Queue[OutgoingMessage] = asyncio.Queue()

        def deliver(message: OutgoingMessage) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(arrived.put_nowait, message)

        request_id = self.session.submit(call.request, deliver)
        try:
            while (message := await arrived.get()).type == "stream":
                yield call.read(message)
            yield call.read(message)
        finally:
            self.session.abort(request_id)


@contextmanager
def _as_the_clients_error() -> Iterator[None]:
    try:
        yield
    except (RequestError, ValueError) as error:
        told = refusal(error)
        kind = dllm_client.InvalidRequest if told.code == "INVALID_ARG" else dllm_client.ServerError
        raise error_for(str(told), kind) from None
