"""/v1/systemone, the System One API. Its state and its descriptions may be any JSON."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from starlette.responses import Response

from dllm_client.gateway.bodies import Body, Json, Many, Part
from dllm_client.gateway.decisions.deciders import Answer, Decider, Question, as_text
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol import limits
from dllm_client.protocol.errors import InvalidRequest


class NoulQuestion(Part):
    type: Literal["noul"]
    instructions: Any = None
    criteria: dict[Literal["true", "false"], Any] = {}

    @model_validator(mode="after")
    def _asks_something(self) -> "NoulQuestion":
        if not any(as_text(own).strip() for own in (self.instructions, *self.criteria.values())):
            raise ValueError("it needs instructions or criteria")
        return self

    def ask(self) -> Question:
        return Question("noul", self.instructions, list(self.criteria.items()))

    def report(self, answer: Answer) -> Json:
        return {"noul": answer.shares[1]}


class ChoiceQuestion(Part):
    type: Literal["choice"]
    instructions: Any = None
    criteria: dict[str, Any] = Field(min_length=1, max_length=255)

    def ask(self) -> Question:
        return Question("choice", self.instructions, list(self.criteria.items()))

    def report(self, answer: Answer) -> Json:
        """The confidence is 0 for a uniform guess, and 1 for certainty."""
        names, chance = list(self.criteria), 1 / len(self.criteria)
        lead = (max(answer.shares) - chance) / (1 - chance) if names[1:] else 1.0
        return {
            "choice": names[answer.best],
            "confidence": min(1.0, max(0.0, lead)),
            "probabilities": dict(zip(names, answer.shares, strict=True)),
        }


class ScoreQuestion(Part):
    type: Literal["score"]
    instructions: Any = None
    criteria: Many[Any] = Field(min_length=1, max_length=10)

    def ask(self) -> Question:
        levels = [(str(number), level) for number, level in enumerate(self.criteria)]
        return Question("score", self.instructions, levels)

    def report(self, answer: Answer) -> Json:
        """The confidence falls with the mean distance from the best level, to 0 at a guess's."""
        legend, count = dict(self.ask().options), len(self.criteria)
        spread = sum(share * abs(level - answer.best) for level, share in enumerate(answer.shares))
        of_a_guess = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
        return {
            "score": answer.mean,
            "confidence": max(0.0, 1 - spread / of_a_guess) if of_a_guess else 1.0,
            "legend": legend,
            "probabilities": dict(zip(legend, answer.shares, strict=True)),
        }


AnyQuestion = Annotated[NoulQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class SystemOneBody(Body):
    state: Any
    questions: dict[str, AnyQuestion] = Field(min_length=1, max_length=limits.GATEWAY_QUESTIONS)

    @field_validator("state", "questions", mode="before")
    @classmethod
    def _is_json(cls, value: object) -> object:
        """Python reads NaN, and takes 1e999 for infinity. Neither could be sent back."""
        json.dumps(value, allow_nan=False)
        return value


async def answer(upstream: Upstream, body: SystemOneBody) -> Response:
    if "temperature" in body.extras():
        raise InvalidRequest("temperature is not supported here, since nothing is drawn")
    messages = [{"role": "user", "content": as_text(body.state)}]
    decider = await Decider.of(upstream, body.state, messages, body.extras())
    decided = await decider.decide([question.ask() for question in body.questions.values()])
    answers = {
        name: {"type": question.type} | question.report(own) | {"x_label_mass": sum(own.masses)}
        for (name, question), own in zip(body.questions.items(), decided, strict=True)
    }
    # The slots that were read count as input.
    usage = {"input_tokens": decider.read + decider.written, "output_tokens": 0}
    return json_response({"model": upstream.name, "answers": answers, "usage": usage})
