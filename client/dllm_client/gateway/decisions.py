"""/v1/decisions. Options get labels, and an answer is the labels' probabilities in one slot."""

import asyncio
import json
import math
import string
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from dllm_client.gateway import items
from dllm_client.gateway.bodies import Body, Json, Many, Part, with_template_options
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol import limits
from dllm_client.protocol.requests import generation_inputs

MAX_CONCURRENT = 32  # requests, so that one call does not fill the queue
LEAD = "Answer:"
YES_OR_NO = [["yes", "Yes"], ["no", "No"]]
LETTERS, DIGITS = string.ascii_uppercase, string.digits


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


class ChoiceQuestion(BaseQuestion):
    type: Literal["choice"]
    choices: Many[Option] = Field(min_length=2, max_length=255)

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[Option]) -> list[Option]:
        if len({choice.value for choice in choices}) < len(choices):
            raise ValueError("the values must differ")
        return choices


class ScoreQuestion(BaseQuestion):
    type: Literal["score"]
    levels: Many[Level] = Field(min_length=2, max_length=10)


Question = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")
]


class DecisionBody(Body):
    input: items.Input
    questions: Many[Question] = Field(min_length=1, max_length=limits.GATEWAY_QUESTIONS)


@dataclass
class Decider:
    """Each question is a request of its own, which shares the input through the prefix cache."""

    upstream: Upstream
    context: list[Json]
    parameters: Json
    knows_yes_and_no: bool  # as single tokens
    read: int = 0
    cached: int = 0
    written: int = 0
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT))

    async def decide(self, question: Question) -> Json:
        text = items.text_of(question.instructions)
        head = {"type": question.type, "name": question.name}
        if isinstance(question, PredicateQuestion):
            if self.knows_yes_and_no:
                masses = await self._read(f"{text}\nAnswer yes or no.", LEAD, YES_OR_NO)
            else:
                masses = await self._choose(text, [("yes", ""), ("no", "")])
            return head | {"probability": _shares(masses)[0]}
        if isinstance(question, ChoiceQuestion):
            values = [choice.value for choice in question.choices]
            options = [(_spelled(choice.value), choice.description) for choice in question.choices]
            masses = await self._choose(text, options)
            shares = _shares(masses)
            listed = [{"value": v, "probability": p} for v, p in zip(values, shares, strict=True)]
            own: Json = {"choice": values[shares.index(max(shares))]}
        else:
            options = [(level.label, level.description) for level in question.levels]
            masses = await self._choose(text, options)
            shares = _shares(masses)
            listed = [
                {"value": value, "label": level.label, "probability": shares[value]}
                for value, level in enumerate(question.levels)
            ]
            own = {"score": sum(value * share for value, share in enumerate(shares))}
        return head | own | {"probabilities": listed, "confidence": min(1.0, max(masses))}

    async def _choose(self, text: str, options: list[tuple[str, str]]) -> list[float]:
        """Beyond the alphabet, a label is a letter and a digit, which are read in turn."""
        count = len(options)
        is_short = count <= len(LETTERS)
        labels = [*LETTERS] if is_short else [a + b for a in LETTERS for b in DIGITS]
        lines = [
            f"{label}. {name}" + (f": {description}" if description else "")
            for label, (name, description) in zip(labels, options, strict=False)
        ]
        text = "\n".join([text, *lines, "Answer with the label of one option."])
        letters = LETTERS[: count if is_short else math.ceil(count / len(DIGITS))]
        by_letter = await self._read(text, LEAD, [[letter] for letter in letters])
        if is_short:
            return by_letter
        masses: list[float] = []
        for letter, mass in zip(letters, by_letter, strict=True):
            digits = [[digit] for digit in DIGITS[: count - len(masses)]]
            masses += [mass * own for own in await self._read(text, f"{LEAD} {letter}", digits)]
        return masses

    async def _read(self, text: str, lead: str, labels: list[list[str]]) -> list[float]:
        """Each label's probability, summed over its spellings, in the slot after `lead`."""
        messages = [*self.context]
        parts = [{"type": "text", "text": text}]
        if messages[-1]["role"] == "user":  # some templates demand that roles alternate
            given = messages.pop()["content"]
            before = [{"type": "text", "text": given}] if isinstance(given, str) else given
            parts = [*before, {"type": "text", "text": f"\n\n{text}"}]
        messages += {"role": "user", "content": parts}, {"role": "assistant", "content": lead}
        parameters = self.parameters | {"labels": [word for label in labels for word in label]}
        async with self.room:
            (result,) = await self.upstream.whole([generation_inputs(messages, parameters)])
        self.read += result.num_input_tokens
        self.written += len(result.token_ids)
        self.cached += result.stats.cached_tokens if result.stats else 0
        found = result.logprobs[0].alternatives
        return [sum(math.exp(t.logprob) for t in found if t.token.strip() in own) for own in labels]


async def answer(upstream: Upstream, body: DecisionBody) -> Response:
    words = [word for label in YES_OR_NO for word in label]
    model = await upstream.look_up({"prompt": "a " + " ".join(words), "add_special_tokens": False})
    parameters = with_template_options(body.extras(), enable_thinking=False)
    parameters |= {"max_tokens": 1, "continue_final_message": True}
    if model["denoises"]:
        parameters["diffusion_max_steps"] = 1
    context = items.as_messages(body.input)
    decider = Decider(upstream, context, parameters, len(model["tokens"]) == 1 + len(words))
    tasks = [asyncio.ensure_future(decider.decide(question)) for question in body.questions]
    try:
        answers = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    usage = items.usage(decider.read, decider.cached, decider.written)
    return json_response({"model": upstream.name, "answers": answers, "usage": usage})


def _spelled(value: str | bool) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _shares(masses: list[float]) -> list[float]:
    total = sum(masses)
    return [mass / total if total else 1 / len(masses) for mass in masses]
