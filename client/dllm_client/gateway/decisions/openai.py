"""/v1/decisions, OpenAI's API."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from dllm_client.gateway import items
from dllm_client.gateway.bodies import Body, Json, Many, Part
from dllm_client.gateway.decisions.deciders import Answer, Decider, Question, as_text
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol import limits


class Option(Part):
    value: str | bool
    description: str = ""


class Level(Part):
    label: str
    description: str = ""


class BaseQuestion(Part):
    instructions: items.Text
    name: str | None = None


class PredicateQuestion(BaseQuestion):
    type: Literal["predicate"]

    def ask(self) -> Question:
        return Question("noul", items.text_of(self.instructions), [])

    def report(self, answer: Answer) -> Json:
        return {"probability": answer.shares[1]}


class ChoiceQuestion(BaseQuestion):
    type: Literal["choice"]
    choices: Many[Option] = Field(min_length=2, max_length=255)

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[Option]) -> list[Option]:
        if len({choice.value for choice in choices}) < len(choices):
            raise ValueError("the values must differ")
        return choices

    def ask(self) -> Question:
        options = [(as_text(own.value), own.description or None) for own in self.choices]
        return Question("choice", items.text_of(self.instructions), options)

    def report(self, answer: Answer) -> Json:
        listed = [{"value": choice.value} for choice in self.choices]
        return {"choice": self.choices[answer.best].value} | _distribution(listed, answer)


class ScoreQuestion(BaseQuestion):
    type: Literal["score"]
    levels: Many[Level] = Field(min_length=2, max_length=10)

    def ask(self) -> Question:
        texts = (": ".join(filter(None, [own.label, own.description])) for own in self.levels)
        options = [(str(number), text) for number, text in enumerate(texts)]
        return Question("score", items.text_of(self.instructions), options)

    def report(self, answer: Answer) -> Json:
        listed = [{"value": value, "label": own.label} for value, own in enumerate(self.levels)]
        return {"score": answer.mean} | _distribution(listed, answer)


AnyQuestion = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")
]


class DecisionBody(Body):
    input: items.Input
    questions: Many[AnyQuestion] = Field(min_length=1, max_length=limits.GATEWAY_QUESTIONS)


async def answer(upstream: Upstream, body: DecisionBody) -> Response:
    messages = items.as_messages(body.input)
    decider = await Decider.of(upstream, _as_state(messages), messages, body.extras())
    decided = await decider.decide([question.ask() for question in body.questions])
    answers = [
        {"type": question.type, "name": question.name} | question.report(own)
        for question, own in zip(body.questions, decided, strict=True)
    ]
    usage = items.usage(decider.read, decider.cached, decider.written)
    return json_response({"model": upstream.name, "answers": answers, "usage": usage})


def _distribution(options: list[Json], answer: Answer) -> Json:
    listed = [own | {"probability": p} for own, p in zip(options, answer.shares, strict=True)]
    return {
        "probabilities": listed,
        "confidence": min(1.0, max(answer.shares) * sum(answer.masses)),
    }


def _as_state(messages: list[Json]) -> Any:
    """A lone message's text, or else all of them. None if one has an image."""
    turns = []
    for message in messages:
        if not isinstance(content := message["content"], str):
            if not all("text" in part for part in content):
                return None
            content = "".join(part["text"] for part in content)
        turns.append(message | {"content": content})
    is_plain = len(turns) == 1 and turns[0].keys() == {"role", "content"}
    return turns[0]["content"] if is_plain else turns
