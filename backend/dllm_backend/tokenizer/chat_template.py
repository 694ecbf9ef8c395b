"""The chat template (the checkpoint's, or a file that replaces it), and what it would omit."""

import logging
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from dllm_backend.errors import InvalidRequest, StartupError
from dllm_backend.tools.syntaxes.base import Messages
from dllm_backend.validation import brief, valid_unicode

logger = logging.getLogger(__name__)

JSON_OBJECT = re.compile(r'\s*\{\s*"')
QUESTION, ANSWER = "probe question", "probe answer"
ASKED = {"role": "user", "content": QUESTION}
TURNS = [ASKED, {"role": "assistant", "content": ANSWER}, ASKED]
PROBES = [TURNS, [{"role": "system", "content": "probe"}, *TURNS]]  # some templates demand one

ROLES = ("system", "user", "assistant", "tool")
MARK = f"m{secrets.token_hex(4)}x"  # which survives any quoting, and is a valid name of a tool
MARKED = re.compile(rf"{MARK}(\d+)x", re.IGNORECASE)

Render = Callable[[Messages, dict[str, Any]], str]


class ChatTemplate:
    def __init__(self, pretrained: Any, file: str | None = None) -> None:
        self._pretrained = pretrained
        self._needs_parts = False  # some vision templates drop content that is a plain string
        if isinstance(pretrained.chat_template, str):
            # An editor's byte order mark would start every prompt.
            pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")
        texts = []
        try:
            texts.append(self._probe())
        except TemplateSyntaxError as error:
            if file is None:
                logger.warning(
                    "chats will be refused: line %d of the checkpoint's chat template: %s. "
                    "The setting chat_template replaces it",
                    *(error.lineno, error.message),
                )
        if file is not None:
            texts.append(self._replace(Path(file).expanduser()))
        # What follows an answer. The model learnt its own template's, even if that is replaced.
        self.endings = [text.partition(ANSWER)[2].lstrip() for text in texts if text]

    @property
    def exists(self) -> bool:
        return bool(self._pretrained.chat_template)

    def mentions(self, text: str) -> bool:
        return text in str(self._pretrained.chat_template)

    def render(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        if not self.exists:
            raise InvalidRequest(
                "messages need a chat template, and this model has none; "
                "send text_input, or give the server the setting chat_template"
            )
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            # transformers renders in Jinja's sandbox.
            text = self._pretrained.apply_chat_template(messages, tokenize=False, **options)
            return valid_unicode(text)
        except Exception as error:
            raise InvalidRequest(
                f"messages: the chat template failed with {brief(str(error))}"
            ) from error

    def _probe(self) -> str | None:
        """A short conversation as the template writes it, if it takes one."""
        for needs_parts in (False, True):
            self._needs_parts = needs_parts
            if QUESTION in (text := self._render_probe() or ""):
                return text
        self._needs_parts = False
        return self._render_probe()

    def _render_probe(self) -> str | None:
        for messages in PROBES:
            try:
                return self.render(messages, {})
            except ValueError as error:
                if isinstance(error.__cause__, TemplateSyntaxError):
                    raise error.__cause__ from None
        return None

    def _replace(self, file: Path) -> str | None:
        setting = f"setting chat_template is {str(file)!r}"
        try:
            self._pretrained.chat_template = file.read_text("utf-8-sig")
        except OSError as error:
            raise StartupError(f"{setting:.200}: {error.strerror}; name a Jinja file") from None
        except UnicodeDecodeError:
            raise StartupError(f"{setting}, which is not UTF-8; save it as that") from None
        if JSON_OBJECT.match(self._pretrained.chat_template):
            raise StartupError(f"{setting}, which is JSON; put the template itself in a file")
        try:
            text = self._probe() if self.exists else ""
        except TemplateSyntaxError as error:
            raise StartupError(f"{setting}: line {error.lineno}: {error.message}") from None
        if text is not None and QUESTION not in text:
            raise StartupError(f"{setting}, which never writes a message's content")
        return text


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def refuse_omissions(
    render: Render, messages: Messages, options: Mapping[str, Any], *, lists_tools: bool
) -> None:
    """Refuses a conversation of which the template would drop a part, such as an unknown role.

    It is rendered a second time, with a numbered mark in place of each of its pieces. Thoughts get
    no mark, since templates leave out the older ones on purpose. Nor do the tools, unless the
    template `lists_tools`: one that never does is for a model that was trained on its own.
    """
    pieces: list[str] = []  # by number: how a refusal names each

    def mark(piece: str) -> str:
        pieces.append(piece)
        return f"{MARK}{len(pieces) - 1}x"

    outline = [_outline(message, index, mark) for index, message in enumerate(messages)]
    options = dict(options)
    if options.get("tools"):
        parameters = {"type": "object", "properties": {}}
        name = mark("the tools") if lists_tools else "f"
        tool = {"name": name, "description": "", "parameters": parameters}
        options["tools"] = [{"type": "function", "function": tool}]
    try:
        written = set(map(int, MARKED.findall(render(outline, options))))
    except InvalidRequest:
        return  # it demands something of the text itself, and the real text has passed
    for number, piece in enumerate(pieces):
        if number not in written:
            raise InvalidRequest(f"the chat template would leave out {piece}")


def _outline(message: dict[str, Any], index: int, mark: Callable[[str], str]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    field = f"messages[{index}]"
    if role == "tool":
        name = f"{field}; put a tool's result directly after its call"
    elif role in ROLES:
        name = f"{field}, which is the {role}'s"
    else:
        name = f"{field}, whose role is {brief(role)}; the usual ones are {', '.join(ROLES)}"
    outline = dict(message)
    if isinstance(content, list):
        outline["content"] = [
            part | {"text": mark(name)} if "text" in part else part for part in content
        ]
    elif content or role != "assistant":
        outline["content"] = mark(name)
    if calls := message.get("tool_calls"):
        outline["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"a": mark(f"a call of {field}")}}}
            for call in calls
        ]
    return outline
