"""What a line asks for, and which of its keys are the user's data, returned with the answer."""

import json
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dllm_client.commands.batch.lines import Line
from dllm_client.protocol.errors import InvalidRequest, nearest
from dllm_client.protocol.requests import PROMPT_KEYS, Inputs, Prompt, embedding_inputs, own_inputs

logger = logging.getLogger(__name__)

# Parameters with names that data sets use as often.
AMBIGUOUS_KEYS = ("choice", "labels", "template", "suffix")
CLIENTS_PARAMETERS = ("images", "tools", "request_id")
MIN_TYPO_SIMILARITY = 0.8  # stricter than for a hint, since `topic` and `step` are no typos
USUAL_IN_DATA_SETS = ("label", "choices", "num_tokens")  # though each is near one of ours

ID_KEYS = ("id", "custom_id")
# A sheet's other columns are its user's own, even if one is headed `priority` or `choice`.
PARAMETER_COLUMNS = ("max_tokens", "temperature", "top_p", "seed")
EMBEDDING_PARAMETERS = (
    "priority",
    "timeout_s",
    "cache_salt",
    "truncate_prompt_tokens",
    "lora_name",
)
PARAMETERS_KEY = "sampling_parameters"

Json = dict[str, Any]


class Keys:
    """Tells a JSON line's parameters from the user's own data."""

    def __init__(self, parameters: Collection[str]) -> None:
        """Plugins add parameters, so their names come from the model."""
        self._parameters = frozenset(parameters)

    def is_data(self, key: str, value: object) -> bool:
        """A misspelled parameter is not data, so that the model refuses it with a hint."""
        if key == "confidence":
            return value not in ("model", "sampled")
        if key in self._parameters or key in CLIENTS_PARAMETERS:
            return key in AMBIGUOUS_KEYS  # the run has stopped for any that is still in doubt
        return _is_no_typo(key, self._parameters)


@lru_cache(1024)  # so the warning is also logged only once per key
def _is_no_typo(key: str, parameters: frozenset[str]) -> bool:
    meant = None if key in USUAL_IN_DATA_SETS else nearest(key, parameters, MIN_TYPO_SIMILARITY)
    if meant in (None, "confidence"):
        logger.warning("%.80a is no parameter, so it comes back as your data", key)
        return True
    return False


@dataclass(frozen=True)
class Options:
    """What the command says of every line."""

    to_prompt: Callable[[str], Prompt]
    parameters: Json = field(default_factory=dict)
    extra_keys: frozenset[str] = frozenset()  # the user's own, though they are named as parameters
    prompt_column: str | None = None


@dataclass
class Task:
    ids: Json = field(default_factory=dict)
    extra: Json = field(default_factory=dict)  # the user's own keys
    prompt: Prompt = ""
    embeds: bool = False  # then `prompt` is the input of an embedding request
    model: str = ""  # that a line in OpenAI's format names
    parameters: Json = field(default_factory=dict)

    def read(self, line: Line, options: Options, keys: Keys) -> None:
        """Raises InvalidRequest, and then still has the ids that it could read."""
        self.read_fields(line_fields(line), options, keys, is_table=line.kind == "row")

    def read_fields(self, fields: Json, options: Options, keys: Keys, *, is_table: bool) -> None:
        self.ids = {key: fields.pop(key) for key in ID_KEYS if key in fields}
        own = [key for key in fields if key in options.extra_keys and key not in PROMPT_KEYS]
        self.extra = {key: fields.pop(key) for key in own}
        if options.prompt_column:
            self._use_column(fields, options.prompt_column)
        given = [key for key in PROMPT_KEYS if key in fields]
        if not is_table and "body" in fields and not given:
            self._read_call(fields)
            return
        if len(given) != 1 and not is_table:  # a row's others are its user's own
            raise InvalidRequest(
                f"the line needs exactly one of {', '.join(PROMPT_KEYS)}, or a key that "
                "--prompt-column names"
            )
        key = given[0]
        value = fields.pop(key)
        if is_table:
            self.extra |= fields
            self.parameters = _row_parameters(fields)
            value = _cell(key, value)
        else:
            self._sort_keys(fields, keys)
        if key == "prompt" and isinstance(value, list):  # as in data sets for training
            key = "messages"
        if not isinstance(value, kind := PROMPT_KEYS[key]):
            raise InvalidRequest(f"{key} must be a {'text' if kind is str else 'list'}")
        self.prompt = options.to_prompt(value) if key == "prompt" else value

    def inputs(self, common: Json, fixed: Json) -> Inputs:
        """Of the command's `common` parameters, an embedding takes only those that apply to it."""
        if not self.embeds:
            return own_inputs(self.prompt, common | self.parameters | fixed)
        common = {name: common[name] for name in EMBEDDING_PARAMETERS if name in common}
        return embedding_inputs(self.prompt, common | self.parameters | fixed)

    def _use_column(self, fields: Json, column: str) -> None:
        """It takes the place of `prompt`, and any key with such a name is then the user's own."""
        found = [key for key in fields if key == column] or [
            key for key in fields if key.lower() == column.lower()
        ]
        if not found:
            raise InvalidRequest(f"the line has no {column!r:.80}, which --prompt-column names")
        prompt = fields.pop(found[0])
        self.extra |= {key: fields.pop(key) for key in PROMPT_KEYS if key in fields}
        fields[found[0] if found[0] in PROMPT_KEYS else "prompt"] = prompt

    def _sort_keys(self, fields: Json, keys: Keys) -> None:
        self.parameters = _line_parameters(fields)
        for key, value in fields.items():
            is_data = key in self.parameters or keys.is_data(key, value)
            if is_data or key == "request_id":
                self.extra[key] = value
            if not is_data:
                self.parameters[key] = value

    def _read_call(self, fields: Json) -> None:
        """A line of OpenAI's batch format. Its body is read as the gateway would."""
        from dllm_client.gateway import chat, completions, embeddings, messages, responses

        url = fields.pop("url", "/v1/chat/completions")
        raw = json.dumps(fields.pop("body")).encode()
        self.extra |= {name: value for name, value in fields.items() if name != "method"}
        chats: dict[str, Any] = {
            "/v1/chat/completions": chat.ChatBody,
            "/v1/responses": responses.ResponsesBody,
            "/v1/messages": messages.MessagesBody,
        }
        if isinstance(url, str) and url in chats:
            body = chats[url].read(raw)
            self.prompt, self.parameters = body.conversation(), body.parameters()
        elif url == "/v1/completions":
            body = completions.CompletionBody.read(raw)
            if len(body.prompt) > 1 or body.echo:
                raise InvalidRequest("a line of a batch takes one prompt, and no echo")
            self.prompt, self.parameters = body.prompt[0], body.parameters()
        elif url == "/v1/embeddings":
            body = embeddings.EmbeddingBody.read(raw)
            self.prompt, self.parameters, self.embeds = body.input, body.extras(), True
        else:
            raise InvalidRequest(
                f"url is {url!r:.80}: a batch takes {', '.join(chats)}, /v1/completions and "
                "/v1/embeddings"
            )
        if getattr(body, "return_token_ids", False):
            raise InvalidRequest("return_token_ids is for the gateway; here, ask for logprobs")
        self.model = body.model


def refuse_ambiguous_keys(line: Line, options: Options) -> None:
    if line.kind != "json":
        return
    try:
        fields = line_fields(line)
        settled = {*options.extra_keys, *_line_parameters(fields)}
    except InvalidRequest:
        return  # which fails that line alone
    settled |= {options.prompt_column or "prompt"}
    for key in AMBIGUOUS_KEYS if options.prompt_column or fields.keys() & PROMPT_KEYS else ():
        if fields.get(key) is not None and key not in settled:
            raise InvalidRequest(
                f"line {line.number} has the key {key!r}, which could be your data or a sampling "
                f"parameter. If it is data, add --extra {key}. If it is the parameter, write it as "
                f'"{PARAMETERS_KEY}": {{"{key}": ...}}'
            )


def _line_parameters(fields: Json) -> Json:
    """Takes them out of the fields. Triton's own routes want them as JSON in a string."""
    given = fields.pop(PARAMETERS_KEY, None) or {}
    given = _parsed(given, PARAMETERS_KEY) if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise InvalidRequest(f"{PARAMETERS_KEY} must be an object")
    return given


def line_fields(line: Line) -> Json:
    if re.search("[\udc80-\udcff]", line.text):
        raise InvalidRequest("the line is not UTF-8; save the file as UTF-8 or UTF-16")
    value = line.text.strip() if line.kind == "text" else _parsed(line.text, "the line")
    if line.kind == "row" and isinstance(value, list):
        raise InvalidRequest(
            "the row has more cells than the header; put a cell that holds the delimiter in quotes"
        )
    return {"prompt": value} if isinstance(value, str) else value if type(value) is dict else {}


def _cell(column: str, text: str) -> object:
    if not text.strip():
        raise InvalidRequest(f"the row's {column} is empty")
    if column == "messages":
        return _parsed(text, column)
    return text.strip() if column == "prompt" else text


def _row_parameters(cells: dict[str, str]) -> Json:
    given = {name.lower(): cell.strip() for name, cell in cells.items() if cell.strip()}
    # In a fraction, a comma can only be the decimal mark.
    return {
        name: given[name].replace(",", ".") if name in ("temperature", "top_p") else given[name]
        for name in PARAMETER_COLUMNS
        if name in given
    }


def _parsed(text: str, name: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise InvalidRequest(f"{name} is not valid JSON: {reason}") from None
