"""Options get labels, and an answer is the labels' probabilities in one slot."""

import asyncio
import json
import math
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from dllm_client.gateway.bodies import Json, with_template_options
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.requests import DECISION, Inputs, generation_inputs
from dllm_client.protocol.results import TokenChoice

MAX_CONCURRENT = 32  # requests, so that one call does not fill the queue
NOISE_SLOTS = 32  # a whole canvas of noise would cost more than the question
LEAD = "Answer:"
NO_OR_YES = [["no", "No"], ["yes", "Yes"]]
LETTERS, DIGITS = string.ascii_uppercase, string.digits


class Question(NamedTuple):
    kind: Literal["noul", "choice", "score"]  # the first is System One's word for yes or no
    instructions: Any
    # Each one's name and meaning. A level's name is its number. Those of "false" and "true" are
    # here only if they were described.
    options: list[tuple[str, Any]]


class Answer(NamedTuple):
    shares: list[float]  # by option, with no before yes
    masses: list[float]  # their probabilities among all tokens

    @property
    def best(self) -> int:
        return self.shares.index(max(self.shares))

    @property
    def mean(self) -> float:
        return math.fsum(level * share for level, share in enumerate(self.shares))


class Decider(ABC):
    """Each question is a request of its own, which shares the input through the prefix cache."""

    def __init__(self, upstream: Upstream) -> None:
        self.read = self.cached = self.written = 0  # tokens
        self._upstream, self._room = upstream, asyncio.Semaphore(MAX_CONCURRENT)

    @staticmethod
    async def of(upstream: Upstream, state: Any, messages: list[Json], extras: Json) -> "Decider":
        """The input comes in both forms, since only the model says which it takes."""
        words = [word for label in NO_OR_YES for word in label]
        model = await upstream.look_up(
            {"prompt": "a " + " ".join(words), "add_special_tokens": False}
        )
        if model.get("decisions"):
            return Trained(upstream, state, extras, model["decisions"])
        parameters = with_template_options(extras, enable_thinking=False)
        parameters |= {"max_tokens": 1, "continue_final_message": True}
        if model["denoises"]:
            parameters["diffusion_max_steps"] = 1
        if width := model.get("noise_width"):
            parameters.setdefault("diffusion_canvas_length", min(width, NOISE_SLOTS))
        return Prompted(upstream, messages, parameters, len(model["tokens"]) == 1 + len(words))

    async def decide(self, questions: Sequence[Question]) -> list[Answer]:
        tasks = [asyncio.ensure_future(self._answer(question)) for question in questions]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    @abstractmethod
    async def _answer(self, question: Question) -> Answer: ...

    async def _first_slot(self, inputs: Inputs) -> Sequence[TokenChoice]:
        async with self._room:
            (result,) = await self._upstream.whole([inputs])
        self.read += result.num_input_tokens
        self.written += len(result.token_ids)
        self.cached += result.stats.cached_tokens if result.stats else 0
        return result.logprobs[0].alternatives


class Trained(Decider):
    """A decision model has its own prompt and labels, and a temperature that calibrates them."""

    def __init__(self, upstream: Upstream, state: Any, extras: Json, rules: Json) -> None:
        super().__init__(upstream)
        if state is None:
            raise InvalidRequest("input has an image, and this model takes only text")
        self._parameters, self._rules = extras | {"logprobs": 0}, rules
        options = self._parameters.pop("read_kwargs", {})
        if not isinstance(options, dict) or options.keys() - {"decision_attention_layout"}:
            raise InvalidRequest("read_kwargs must be an object with decision_attention_layout")
        self._common = options | {"state": state}

    async def decide(self, questions: Sequence[Question]) -> list[Answer]:
        if len(questions) > (most := self._rules["max_questions"]):
            raise InvalidRequest(f"questions has {len(questions)} items: this model takes {most}")
        return await super().decide(questions)

    async def _answer(self, question: Question) -> Answer:
        parameters = self._parameters | {DECISION: self._common | question._asdict()}
        found = await self._first_slot(Inputs(sampling_parameters=parameters, stream=True))
        logprobs, temperature = (
            [t.logprob for t in found],
            self._rules["temperatures"][question.kind],
        )
        weights = [math.exp((own - max(logprobs)) / temperature) for own in logprobs]
        return Answer(_shares(weights), list(map(math.exp, logprobs)))


class Prompted(Decider):
    """Any other model is asked in a chat."""

    def __init__(
        self, upstream: Upstream, context: list[Json], parameters: Json, knows_yes_and_no: bool
    ) -> None:
        """`knows_yes_and_no` if those words are single tokens."""
        super().__init__(upstream)
        self._context, self._parameters = context, parameters
        self._knows_yes_and_no = knows_yes_and_no

    async def _answer(self, question: Question) -> Answer:
        text = as_text(question.instructions)
        lines = [_line(name, meaning, question.kind) for name, meaning in question.options]
        if question.kind != "noul":
            masses = await self._choose(text, lines)
        elif self._knows_yes_and_no:
            masses = await self._read(
                "\n".join([text, *lines, "Answer yes or no."]), LEAD, NO_OR_YES
            )
        else:
            masses = (await self._choose("\n".join([text, *lines]), ["yes", "no"]))[::-1]
        return Answer(_shares(masses), masses)

    async def _choose(self, text: str, options: list[str]) -> list[float]:
        """Beyond the alphabet, a label is a letter and a digit, which are read in turn."""
        count = len(options)
        is_short = count <= len(LETTERS)
        labels = [*LETTERS] if is_short else [a + b for a in LETTERS for b in DIGITS]
        lines = [f"{label}. {option}" for label, option in zip(labels, options, strict=False)]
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
        messages = [*self._context]
        parts = [{"type": "text", "text": text}]
        if messages[-1]["role"] == "user":  # some templates demand that roles alternate
            given = messages.pop()["content"]
            before = [{"type": "text", "text": given}] if isinstance(given, str) else given
            parts = [*before, {"type": "text", "text": f"\n\n{text}"}]
        messages += {"role": "user", "content": parts}, {"role": "assistant", "content": lead}
        parameters = self._parameters | {"labels": [word for label in labels for word in label]}
        found = await self._first_slot(generation_inputs(messages, parameters))
        return [sum(math.exp(t.logprob) for t in found if t.token.strip() in own) for own in labels]


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _line(name: str, meaning: Any, kind: str) -> str:
    if kind == "score":
        return as_text(meaning)
    name = {"false": "no", "true": "yes"}[name] if kind == "noul" else name
    return f"{name}: {text}" if (text := as_text(meaning)) else name


def _shares(masses: list[float]) -> list[float]:
    total = sum(masses)
    return [mass / total if total else 1 / len(masses) for mass in masses]
