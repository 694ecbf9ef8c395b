"""The keys of `sampling_parameters`, with their types and ranges."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dllm_backend.validation import Fields, Integer, Number, Text

TokenIds = list[Annotated[Integer, Field(ge=0)]]
StopStrings = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=1024)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
NEUTRAL_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
# These are apply_chat_template's own arguments. One would let a request bring its own template.
RESERVED_TEMPLATE_KEYS = frozenset(
    {"chat_template", "conversation", "max_length", "padding", "tokenize", "tokenizer_kwargs"}
    | {"truncation", "return_assistant_tokens_mask", "return_dict", "return_tensors"}
)


class Urgency(Fields):
    """The only parameters that apply to embeddings too."""

    priority: Integer = Field(0, ge=-(2**31), lt=2**31)
    timeout_s: Number | None = Field(None, gt=0)


class SamplingParameters(Urgency):
    max_tokens: Integer | None = Field(None, ge=1)
    min_tokens: Integer = Field(0, ge=0)
    ignore_eos: bool = False
    stop: StopStrings = Field([], max_length=64)
    stop_token_ids: TokenIds = Field([], max_length=256)
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    temperature: Number = Field(0, ge=0, le=100)
    top_p: Number = Field(1, gt=0, le=1)
    top_k: Integer = Field(0, ge=-1, lt=2**31)
    min_p: Number = Field(0, ge=0, le=1)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    n: Integer = Field(1, ge=1, le=128)
    best_of: Integer | None = None
    presence_penalty: Number = 0
    frequency_penalty: Number = 0
    repetition_penalty: Number = 1

    logprobs: Integer | None = Field(None, ge=0, le=256)
    logprob_token_ids: TokenIds = Field([], max_length=256)

    algorithm: str | None = None
    diffusion_canvas_length: Integer | None = Field(None, ge=1)
    diffusion_max_steps: Integer | None = Field(None, ge=1)
    diffusion_read_only: bool = False
    diffusion_seed_canvas: TokenIds | None = Field(None, min_length=1)
    diffusion_pinned: TokenIds = []
    diffusion_constrained: bool = False

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_switch(cls, value: object) -> object:
        """Triton's OpenAI front end passes on the chat API's boolean."""
        return (0 if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_together(self) -> "SamplingParameters":
        for name, neutral in NEUTRAL_PENALTIES.items():
            if getattr(self, name) != neutral:
                raise ValueError(f"{name} is {getattr(self, name)}: only {neutral} is supported")
        if self.best_of not in (None, 1, self.n):
            raise ValueError(f"best_of is {self.best_of}: only 1 or n is supported")
        if reserved := RESERVED_TEMPLATE_KEYS & self.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs can't set {min(reserved)}")
        if self.diffusion_constrained and not self.logprob_token_ids:
            raise ValueError("diffusion_constrained needs logprob_token_ids")
        if self.diffusion_pinned and not self.diffusion_seed_canvas:
            raise ValueError("diffusion_pinned needs diffusion_seed_canvas")
        slots = len(self.diffusion_seed_canvas or ())
        if self.diffusion_pinned and max(self.diffusion_pinned) >= slots:
            raise ValueError(
                f"diffusion_pinned holds {max(self.diffusion_pinned)}: "
                f"the seed's slots are 0 to {slots - 1}"
            )
        return self
