"""A decision model's own prompt: the state and one question as JSON, and then a mask.

decision.json has the labels that stand for the options, and decision_template.jinja wraps the JSON.
"""

import json
import re
from array import array
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from dllm_backend.errors import InvalidRequest, StartupError, TooLong
from dllm_backend.inputs.parameters import Urgency
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import require
from dllm_backend.models.family import ModelInfo
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.tools.markers import any_of
from dllm_backend.validation import Fields, Text, brief, parse_fields, valid_unicode
from dllm_client.protocol import limits
from dllm_client.protocol.requests import DECISION

RULES_FILE, TEMPLATE_FILE = "decision.json", "decision_template.jinja"
Kind = Literal["noul", "choice", "score"]  # the first is a question of yes or no
Attention = Literal["state_sees_own_question", "state_sees_no_questions"]
USUAL_MEANINGS = {"false": "No, the condition does not hold.", "true": "Yes, the condition holds."}
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
ESCAPE_OR_RUN = re.compile(r'\\u.{4}|\\.|([^"\\]++)')


class Rules(Fields):
    """decision.json."""

    labels: dict[str, Annotated[list[str], Field(min_length=2)]]
    temperature: dict[str, Annotated[float, Field(gt=0)]] = {}
    noul_options: tuple[Literal["false"], Literal["true"]] = ("false", "true")
    max_questions: int = Field(ge=1)
    max_input_tokens: int = Field(ge=1)
    max_candidates_per_read: int = Field(ge=2)


class Question(Fields):
    state: Any = None
    kind: Kind
    instructions: Any = None
    options: list[tuple[Text, Any]]  # each one's name and meaning
    decision_attention_layout: Attention | None = None


class Parameters(Urgency):
    decision: dict[str, Any]
    lora_name: Text | None = None
    logprobs: Literal[0] = 0


class DecisionPrompts:
    """Safe on any thread."""

    def __init__(self, checkpoint: Checkpoint, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._mask = tokenizer, info.mask_token_id
        self._markers = any_of(filter(None, tokenizer.added_ids))
        config, given = info.config.raw, checkpoint.read_json(RULES_FILE)
        require(config, "decision_attention_layout", *get_args(Attention))
        self._attention = config.get("decision_attention_layout") or "state_sees_own_question"
        self._state_end = config.get("state_end_token_id")
        has_end = self._state_end is not None or self._attention == "state_sees_no_questions"
        if has_end and self._state_end not in list(tokenizer.added):
            raise StartupError(
                f"state_end_token_id in config.json is {brief(self._state_end)}: "
                "write the id of the added token that ends a state"
            )
        try:
            known = {key: given[key] for key in given.keys() & Rules.model_fields}
            self._rules = parse_fields(Rules, known, "the key")
            self._labels = {kind: self._label_ids(kind) for kind in get_args(Kind)}
        except InvalidRequest as error:
            raise StartupError(f"{RULES_FILE} of {checkpoint.name}: {error}") from None
        try:
            self._template = (checkpoint.folder / TEMPLATE_FILE).read_text("utf-8-sig")
            self._encode(None, {"question": "", "options": []})
        except Exception as error:  # a template may raise anything
            raise StartupError(
                f"{TEMPLATE_FILE} of {checkpoint.name} can't be used ({error!s:.200}); "
                "put the published one beside config.json"
            ) from None

    def describe(self) -> dict[str, Any]:
        temperatures = {kind: self._rules.temperature.get(kind, 1.0) for kind in self._labels}
        return {"max_questions": self._rules.max_questions, "temperatures": temperatures}

    def rewrite(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """As a request for the labels' probabilities in one slot, and how many tokens to seal."""
        asked = parse_fields(Parameters, inputs["sampling_parameters"], "parameter")
        question = parse_fields(Question, asked.decision, "the question's")
        options, labels = question.options, self._labels[question.kind]
        if question.kind == "noul":
            options = list((USUAL_MEANINGS | dict(options)).items())
        most = min(len(labels), self._rules.max_candidates_per_read, limits.LISTED_TOKENS)
        if not 2 <= len(options) <= most:
            raise InvalidRequest(
                f"a question has {len(options)} options or levels: this model takes 2 to {most}"
            )
        codes = self._rules.labels[question.kind]
        listed = [
            {"code": code, "label": name, "meaning": meaning}
            for code, (name, meaning) in zip(codes, options, strict=False)
        ]
        tokens = self._encode(
            question.state, {"question": question.instructions, "options": listed}
        )
        parameters = asked.model_dump(exclude={DECISION}, exclude_unset=True)
        parameters |= {"max_tokens": 1, "logprob_token_ids": labels[: len(options)]}
        own = {"input_ids": tokens[:-1], "sampling_parameters": parameters}
        return {**inputs, **own}, self._sealed(question, tokens)

    def _sealed(self, question: Question, tokens: list[int]) -> int:
        if (question.decision_attention_layout or self._attention) == "state_sees_own_question":
            return 0
        if self._state_end is None:
            raise InvalidRequest(
                "state_sees_no_questions needs a checkpoint with state_end_token_id; leave it out"
            )
        return tokens.index(self._state_end) + 1

    def _label_ids(self, kind: str) -> list[int]:
        labels = self._rules.labels.get(kind, [])
        encoded = [self._tokenizer.encode(label, add_special_tokens=False) for label in labels]
        ids = [tokens[0] for tokens in encoded if len(tokens) == 1]
        if not labels or len(set(ids)) < len(labels):
            raise InvalidRequest(f"labels of {kind} must be there, and be distinct single tokens")
        return ids

    def _encode(self, state: object, question: dict[str, Any]) -> list[int]:
        """The token that ends the state stands inside the JSON object, before its next key."""
        tokenizer, end, limit = self._tokenizer, self._state_end, self._rules.max_input_tokens
        marker = "" if end is None else tokenizer.added[end].content
        content = f"{self._dump({'state': state})[:-1]}{marker}, {self._dump(question)[1:]}"
        text = tokenizer.pretrained.apply_chat_template(
            [{"role": "user", "content": ""}],
            chat_template=self._template,
            tokenize=False,
            decision_content=content,
        )
        tokens = tokenizer.encode(text, add_special_tokens=False, limit=limit)
        has_one_end = end is None or tokens.count(end) == 1
        if tokens[-1:] != [self._mask] or tokens.count(tokens[-1]) > 1 or not has_one_end:
            raise InvalidRequest("a prompt must end in its only mask, and end its state once")
        if len(tokens) > limit:
            raise TooLong(f"the prompt has {len(tokens)} tokens: this model takes {limit}")
        return tokens

    def _dump(self, value: object) -> str:
        """A text that spells an added token gets a JSON escape, and so stays text."""
        try:
            text = valid_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except ValueError as error:
            raise InvalidRequest(f"the state or a question is no valid JSON: {error}") from None
        if not self._markers.search(text):
            return text
        return STRING.sub(lambda string: ESCAPE_OR_RUN.sub(self._escape, string[0]), text)

    def _escape(self, piece: re.Match[str]) -> str:
        """Escapes the first character of each added token. They may overlap."""
        if not (run := piece[1]):
            return piece[0]
        parts, done = list[str](), 0
        while found := self._markers.search(run, done):
            units = array("H", found[0][0].encode("utf-16-le"))
            parts += run[done : found.start()], *(f"\\u{unit:04x}" for unit in units)
            done = found.start() + 1
        return "".join([*parts, run[done:]])
