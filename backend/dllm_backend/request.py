"""A request as the scheduler sees it, already validated and tokenized, and what it gives back."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from dllm_backend.layout import AttentionPattern
from dllm_client.protocol.results import FinishReason, Stats

DraftStates = int | Literal["auto"]
ToolCall = dict[str, Any]  # in OpenAI's form
MAX_AUTO_DRAFTS = 7


class DecodingAlgorithm(Protocol):
    """The part of a decoding algorithm that the scheduler uses."""

    @property
    def needs_host(self) -> bool:
        """True if a pass can't be launched before the result of the last one is read."""

    edits: ClassVar[bool]  # a closed slot can still change

    def max_steps(self, open_slots: int) -> int:
        """The most passes that a canvas can take."""

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int] | None:
        """Opening tokens for the `count` slots after `tokens`, or None for masks."""


class TextReader(Protocol):
    """Turns one sample's tokens into text, and watches for stop strings."""

    def feed(self, tokens: Sequence[int]) -> int | None:
        """Returns how many of the tokens it took to complete a stop string, if they did."""

    def take_into(self, output: "SampleOutput") -> None:
        """Adds what is new, less any that later tokens could change. May refine `finish_reason`."""

    def take_offsets(self, count: int) -> list[int]:
        """Where in the text each of the last `count` tokens starts, a stop token included."""


class Grammar(Protocol):
    """Where one sample stands in its grammar. Only `advance` moves it."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def allowed_after(self, tokens: Sequence[int]) -> bytes:
        """A bit for each token that may follow these, the lowest first."""

    def accepts(self, tokens: Sequence[int]) -> int:
        """How many of the tokens may follow in a row. None may after a stop token."""

    def check(self) -> None:
        """Raises the request's error if the grammar has met a dead end or a limit."""


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    # A drawn token's confidence is its chance under the rules above, and not the model's own.
    sampled_confidence: bool = False


class ProcessorUse(NamedTuple):
    """A request's use of one logits processor."""

    kind: type[Any]
    parameters: Any
    sizes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Generation:
    """How to decode. The samples of a request share it."""

    algorithm: DecodingAlgorithm
    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    writes_stop_token: bool = False  # into the text, unless it is skipped as special
    sampling: Sampling = Sampling()
    max_steps: int | None = None
    read_only: bool = False  # one canvas, as wide as the blocks that the seed touches
    seed_canvas: tuple[int | None, ...] = ()  # from the prompt's end; None is an open slot
    seed_is_noise: bool = False  # its slots stay open: it only says what they are fed
    ends_with_seed: bool = False
    pinned: frozenset[int] = frozenset()  # indices into seed_canvas
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    logprobs: int | None = None  # how many alternatives to report; None for no report
    logprob_token_ids: tuple[int, ...] = ()
    processed_logprobs: bool = False  # those that the tokens were drawn from
    emits_full_blocks: bool = False  # the last one's tokens too, past the answer's end
    opens_ahead: bool = False  # a canvas can be prepared before the one before it has finished
    processors: tuple[ProcessorUse, ...] = ()
    draft_states: DraftStates = 0

    @property
    def max_drafts(self) -> int:
        return MAX_AUTO_DRAFTS if self.draft_states == "auto" else self.draft_states


@dataclass(slots=True, eq=False)
class Image:
    key: bytes  # tells its content from any other's
    file: bytes
    row_count: int
    rows: Any = None  # [row_count, hidden], once it has been encoded


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """Positions of a prompt that get an image's rows in place of their tokens' embeddings."""

    start: int
    end: int
    image: Image
    first_row: int  # of the image's
    two_way: bool  # they see each other, so no chunk may end among them
    window: int = 0  # the model's sliding window, which hides none of them from another


@dataclass(frozen=True, slots=True)
class SequenceSpec:
    """One of a request's `n` answers, or one input of an embedding request."""

    prompt: list[int]
    attention: AttentionPattern
    noise_key: int = 0
    reader: TextReader | None = None
    grammar: Grammar | None = None
    closing: tuple[int, ...] = ()  # under full attention, tokens that stand after the answer
    images: tuple[ImageSpan, ...] = ()
    cache_salt: bytes = b""  # only sequences with the same one share cached pages
    adapter: Any = None  # only the worker looks inside it. The salt has its key.
    is_watched: bool = False  # it wants a snapshot of its canvas after each pass


@dataclass(frozen=True, slots=True)
class Scoring:
    """A sequence whose answer is given: the prompt, after its first token."""

    sample: SequenceSpec
    generation: Generation


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What the scheduler needs to hold a place for any of the kinds below."""

    priority: int = 0
    timeout_s: float | None = None
    arrival: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, slots=True)
class GenerationRequest(Request):
    samples: list[SequenceSpec]
    generation: Generation
    stream: bool = False
    encode_images: Callable[[], Future[None]] | None = None  # starts what must end before a pass
    scoring: Scoring | None = None  # runs before the samples


@dataclass(frozen=True, slots=True)
class EmbeddingRequest(Request):
    samples: list[SequenceSpec]


@dataclass(frozen=True, slots=True)
class PendingRequest(Request):
    """One that is slow to build. The scheduler holds its place and its deadline meanwhile."""

    start_building: "Callable[[], Future[Request | Output]]"


@dataclass(frozen=True, slots=True)
class SlotLogprob:
    token_id: int
    logprob: float
    step: int  # the pass over its canvas that settled it; 0 if the request gave it
    alternatives: list[tuple[int, float]]
    entropy: float = 0.0  # of the distribution that they come from, in nats


@dataclass(slots=True)
class SampleOutput:
    """What is new for one sample since the request's last message."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[SlotLogprob] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    embedding: list[float] | None = None
    text_offsets: list[int] = field(default_factory=list)  # one for each of `logprobs`
    blocks: list[int] = field(default_factory=list)  # likewise: the number of its canvas
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended it


@dataclass(frozen=True, slots=True)
class Snapshot:
    offset: int  # tokens of the answer before these slots
    step: int
    finished: bool
    token_ids: list[int | None]  # None for a mask
    open: list[bool]


@dataclass(frozen=True, slots=True)
class Output:
    samples: list[SampleOutput]
    num_input_tokens: int
    stats: Stats | None = None  # on the last message only
    canvas: Snapshot | None = None
    scored_prompt: SampleOutput | None = None  # from its second token on; in the first message only


@dataclass(frozen=True, slots=True)
class IncomingMessage:
    """What goes into the scheduler's inbox. Its one type is `new_request`."""

    request_id: str
    type: str
    data: Any = None


@dataclass(frozen=True, slots=True)
class OutgoingMessage:
    """A request gets any number of `stream` messages, then one `result` or one `error`."""

    request_id: str
    type: Literal["stream", "result", "error"]
    data: Any = None
