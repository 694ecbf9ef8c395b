"""Recent responses and their items, in memory, for `previous_response_id` and `item_reference`."""

import contextlib
import json
from collections import OrderedDict, defaultdict
from functools import partial

from pydantic import TypeAdapter

from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.items import Item, Reference
from dllm_client.offload import offload_if_large
from dllm_client.protocol import limits
from dllm_client.protocol.errors import InvalidRequest

ENTRY_BYTES = 512  # what an entry costs beside its JSON, generously
ITEMS = TypeAdapter(list[Item])
GONE = (
    "is not stored: it was made with store false, or with another key or gateway, or it has been "
    "deleted or has made room for newer ones"
)


class Store:
    """One key's. It holds JSON as bytes, so that its size is known."""

    def __init__(self, max_bytes: int = limits.STORED_BYTES) -> None:
        # By kind and id, the least recently used first.
        self._entries: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._bytes, self._max_bytes = 0, max_bytes

    def save(self, response: Json, given: list[Item]) -> None:
        """`given` is its own input, without that of the responses before it."""
        turn = [*(item.model_dump(exclude_none=True) for item in given), *response["output"]]
        self._put("response", response["id"], response)
        self._put("turn", response["id"], turn)
        self._put("previous", response["id"], response.get("previous_response_id"))
        for item in response["output"]:
            self._put("item", item["id"], [item])

    def response(self, response_id: str) -> bytes:
        if (found := self._get("response", response_id)) is None:
            raise ApiError(404, "response_not_found", f"the response {response_id!a:.80} {GONE}")
        return found

    def delete(self, response_id: str) -> None:
        for item in json.loads(self.response(response_id))["output"]:
            self._drop(("item", item["id"]))
        for kind in ("response", "turn", "previous"):
            self._drop((kind, response_id))

    async def history(self, response_id: str | None) -> list[Item]:
        """The input and output of that response, after those of all that led to it."""
        turns = []
        while response_id:
            turn, previous = self._get("turn", response_id), self._get("previous", response_id)
            if turn is None or previous is None:
                message = f"previous_response_id: the response {response_id!a:.80} {GONE}"
                raise ApiError(
                    400, "previous_response_not_found", f"{message}. Send the whole input"
                )
            turns.append(turn)
            response_id = json.loads(previous)
        return await _read(turns[::-1])

    async def resolved(self, given: list[Item]) -> list[Item]:
        """With each reference replaced by its item."""
        found = []
        for item_id in (item.id for item in given if isinstance(item, Reference)):
            if (item := self._get("item", item_id)) is None:
                message = f"input refers to {item_id!a:.80}, which {GONE}. Send the item itself"
                raise ApiError(404, "item_not_found", message)
            found.append(item)
        stored = iter(await _read(found))
        return [next(stored) if isinstance(item, Reference) else item for item in given]

    def _get(self, kind: str, name: str) -> bytes | None:
        with contextlib.suppress(KeyError):
            self._entries.move_to_end((kind, name))
        return self._entries.get((kind, name))

    def _put(self, kind: str, name: str, value: object) -> None:
        entry = json.dumps(value).encode()
        if len(entry) + ENTRY_BYTES > self._max_bytes:
            return  # it would only push all the others out
        self._entries[kind, name] = entry
        self._bytes += len(entry) + ENTRY_BYTES
        while self._bytes > self._max_bytes:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: tuple[str, str]) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._bytes -= len(entry) + ENTRY_BYTES


class Stores(defaultdict[str | None, Store]):
    """By API key. A gateway admits only the keys that it was given, so their number is fixed."""

    def __init__(self) -> None:
        super().__init__(Store)


async def _read(lists: list[bytes]) -> list[Item]:
    """A short request could name one large item many times, so the sum has a body's limit."""
    size = sum(map(len, lists))
    has_images = size > limits.INPUT_BYTES and any(b";base64," in own for own in set(lists))
    if size > (limit := limits.BYTES_WITH_IMAGES if has_images else limits.INPUT_BYTES):
        raise InvalidRequest(f"the stored input comes to {size} bytes: at most {limit}")
    return await offload_if_large(partial(_parsed, lists), size)


def _parsed(lists: list[bytes]) -> list[Item]:
    return [item for own in lists for item in ITEMS.validate_python(json.loads(own))]
