"""Puts tools' results in the order of their calls.

Most templates write no ids, so a model takes the first result for the first call's.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.tools.syntaxes.base import Messages
from dllm_backend.validation import brief

_Key = tuple[str, str] | None


@dataclass(eq=False, slots=True)
class _Call:
    number: int  # in the conversation
    turn: int  # the assistant's messages in a row are one turn
    label: str  # the id that it came with, or else its function's name
    own_id: object  # which no other open call has
    is_answered: bool = False


class _OpenCalls:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._latest: list[_Call] = []  # those of the assistant's last turn
        # By id, by name, and all under None. In each, the latest turn's come first.
        self._found: defaultdict[_Key, deque[_Call]] = defaultdict(deque)

    def add(self, turn: int, calls: list[dict[str, Any]]) -> None:
        added: defaultdict[_Key, list[_Call]] = defaultdict(list)
        for call in calls:
            given, name = str(call.get("id") or ""), call["function"]["name"]
            if not given or ("id", given) in added:  # templates that do read ids need them apart
                call["id"] = f"call{len(self.calls):05}"
            own = _Call(len(self.calls), turn, given or name, call["id"])
            self.calls.append(own)
            for key in (("id", given), ("name", name), None):
                added[key].append(own)
        self._latest = added.get(None, [])
        for key, listed in added.items():
            self._found[key].extendleft(reversed(listed))

    def take(self, result: dict[str, Any], *, is_alone: bool) -> _Call | None:
        """A result's call: by id, or where either has no id, by name or else by position."""
        given, name = str(result.get("tool_call_id") or ""), ("name", str(result.get("name")))
        keys: list[_Key] = [("id", given), ("id", "")] if given else [name, None]
        if len(self._latest) == 1 and is_alone and ("id", given) not in self._found:
            keys.append(("id", self._latest[0].label))  # a wrong id can only mean this call
        for key in keys:
            waiting = self._found.get(key)
            while waiting:
                if not (call := waiting.popleft()).is_answered:
                    call.is_answered = True
                    return call
        return None


def with_results_in_order(messages: Messages) -> Messages:
    """Refuses a result that would still be taken for another call's."""
    ordered = list(messages)
    calls = _OpenCalls()
    runs = groupby(enumerate(messages), lambda pair: pair[1]["role"] == "assistant")
    for turn, (is_assistants, run) in enumerate(runs):
        if is_assistants:
            calls.add(turn, [call for _, own in run for call in own.get("tool_calls", ())])
            continue
        results = {place: own for place, own in run if own["role"] == "tool"}
        answered = {p: calls.take(own, is_alone=len(results) == 1) for p, own in results.items()}
        _refuse_gaps(calls.calls, answered)
        last = len(calls.calls)
        numbers = {place: call.number if call else last for place, call in answered.items()}
        for place, source in zip(answered, sorted(answered, key=numbers.__getitem__), strict=True):
            call = answered[source]
            ordered[place] = messages[source] | ({"tool_call_id": call.own_id} if call else {})
    return ordered


def _refuse_gaps(calls: list[_Call], answered: dict[int, _Call | None]) -> None:
    """Only the last calls of the latest turn may lack a result, and those of turns before."""
    if not answered or not calls:
        return
    first_turn = min((call or calls[-1]).turn for call in answered.values())
    place, last = max(answered.items(), key=lambda pair: pair[1].number if pair[1] else len(calls))
    for call in reversed(calls):
        if call.turn < first_turn:
            return
        is_trailing = last and call.turn == last.turn and call.number > last.number
        if not call.is_answered and not is_trailing:
            raise InvalidRequest(
                f"the call {brief(call.label)} has no result, so messages[{place}] could be taken "
                "for it; send a result for each call, with that call's id"
            )
