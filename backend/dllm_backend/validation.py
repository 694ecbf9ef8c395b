"""Field types and error wording that settings and requests share."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from dllm_backend.errors import InvalidRequest
from dllm_client.protocol import limits
from dllm_client.protocol.errors import hint

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: object) -> str:
    """A user's value as it may stand in a message: quoted, escaped and short."""
    if isinstance(value, dict):  # or all of its keys would be sorted
        value = dict(islice(value.items(), _brief.maxdict + 1))
    return _brief.repr(value)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise InvalidRequest("input should be a number, not a boolean")
    return value


def valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"character {error.start} is a lone surrogate") from None
    return text


def from_json(value: object) -> object:
    return parse_json(value, "it") if isinstance(value, str) else value


def _draft_states(value: object) -> object:
    if str(value) not in ("auto", *map(str, range(limits.DRAFTS + 1))):
        raise InvalidRequest(f"it must be auto, or a whole number from 0 to {limits.DRAFTS}")
    return value


Drafting = Annotated[int | Literal["auto"], BeforeValidator(_draft_states)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(from_json)]
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Text = Annotated[str, AfterValidator(valid_unicode)]


class Fields(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


FieldsT = TypeVar("FieldsT", bound=Fields)


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    return f"unknown {kind} {brief(name)}{hint(str(name), valid)}"


def parse_fields(model: type[FieldsT], values: Mapping[str, Any], kind: str) -> FieldsT:
    """Validates `values`, where null means the default. A refusal is one line."""
    for name in values:
        if name not in model.model_fields:
            raise InvalidRequest(unknown_name(kind, name, model.model_fields))
    try:
        return model.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        message = message[0].lower() + message[1:]
        if first["loc"]:
            name = str(first["loc"][0])
            message = f"{kind} {name} is {brief(values.get(name))}: {message}"
        raise InvalidRequest(message) from None


def checked_ids(ids: object, vocab_size: int, field: str) -> list[int]:
    if not isinstance(ids, list):
        raise InvalidRequest(f"{field} is {brief(ids)}: it must be a list of token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"{field} holds {brief(token)}: token ids are 0 to {vocab_size - 1}"
            )
    return ids


def parse_json(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > limits.JSON_DEPTH:  # or a million numbers are walked
        check_depth(value, name)
    return value


def check_depth(value: object, name: str) -> None:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [x for item in containers for x in (item.values() if type(item) is dict else item)]
    raise _too_deep(name)


def _too_deep(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is nested more than {limits.JSON_DEPTH} levels deep")
