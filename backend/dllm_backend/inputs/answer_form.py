"""What an answer may consist of: a thought, calls, and text that is free or keeps to a grammar."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar import schemas
from dllm_backend.inputs.parameters import AGAINST_GRAMMARS, GRAMMAR_FIELDS, SamplingParameters
from dllm_backend.outputs.detokenizer import Detokenizer
from dllm_backend.outputs.message_reader import MessageParser, MessageReader
from dllm_backend.outputs.text_reader import Reader, TextRules
from dllm_backend.request import TextReader
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.tools.choice import ToolUse
from dllm_backend.tools.markers import Place
from dllm_backend.tools.syntaxes.base import Lark, literal
from dllm_backend.validation import brief

# Whether a thought is set apart. With True a grammar leaves room for one. With "auto" it does so
# only if thinking has been turned on, since the room would invite a thought that nobody asked for.
Separation = bool | Literal["auto"]


@dataclass(frozen=True)
class AnswerForm:
    """Gives the grammar that keeps an answer to this form, and the readers that take it apart."""

    tokenizer: Tokenizer
    options: SamplingParameters
    use: ToolUse | None
    place: Place | None  # None for a model that writes no thoughts
    separation: Separation = False

    @property
    def grammar_field(self) -> str | None:
        """What an error about the grammar is blamed on. None if there is no grammar."""
        own = self.options.grammar_field
        if self.use and own:
            return f"{own} with tools"
        return "tools" if self.use and self.use.needs_grammar else own

    def grammar(self) -> str:
        options, use, text = self.options, self.use, self._text_grammar()
        if text and not use and not self._has_room_for_thought:
            return text
        for name in sorted(options.given & AGAINST_GRAMMARS - {"stop", *GRAMMAR_FIELDS}):
            raise InvalidRequest(f"a strict or required tool can't be combined with {name}")
        lark = Lark(self.tokenizer.dialect.markers)
        if not use:
            answer = lark.include(str(text))
        elif use.is_required:
            # Agents send their json_schema with every turn, also with one that must be a call.
            if (own := options.grammar_field) not in (None, "json_schema"):
                raise InvalidRequest(f"{own} can't apply: a required tool makes the answer a call")
            answer = self._calls(lark, use, lark.marker)
        elif text:
            answer = f"{self._calls(lark, use, lark.marker)} | {lark.include(text)}"
        else:
            # Left to itself, a model may think whether or not that is set apart.
            calls = self._calls(lark, use, lark.text_until)
            return lark.source(f"{self._thought(lark)} ({calls})? TEXT")
        return lark.source(
            f"{self._thought(lark) if self._has_room_for_thought else ''} ({answer})"
        )

    def readers(self, prompt: Sequence[int], offset: int | None) -> list[TextReader]:
        """One a sample, each continuing the prompt's text. `offset` is a Reader's."""
        tokenizer, options, dialect = self.tokenizer, self.options, self.tokenizer.dialect
        rules = TextRules.of(
            tokenizer,
            () if options.grammar_field else options.stop,  # a stop would break the schema
            min_tokens=options.min_tokens,
            skip_special_tokens=options.skip_special_tokens,
            keeps_stop=options.include_stop_str_in_output,
        )
        visible = [token for token in prompt if token not in rules.skipped]
        start = Detokenizer.after(visible, tokenizer.token_bytes)
        checked = self._schema if self._schema and self._schema.needs_check else None
        if not (self.use or self._separates or checked):
            return [Reader(rules, copy(start), offset) for _ in range(options.n)]

        watched = [*dialect.syntax.all_markers()] if self.use else []
        if self._follows_thought and dialect.thought:
            watched += dialect.thought.opening, dialect.thought.closing
        ids = dialect.markers.ids
        signed = {ids[m]: dialect.markers.signed(m) for m in watched if m in ids}
        headers = {token: text for token, text in rules.headers.items() if token not in signed}
        plain = replace(rules, stops=None, skipped=rules.skipped | {*signed}, headers=headers)
        place = self.place if self._follows_thought else None

        def message_reader() -> MessageReader:
            parser = MessageParser(dialect, self.use, place, rules.skipped, self._separates)
            return MessageReader(Reader(plain, copy(start), offset), signed, parser, rules, checked)

        return [message_reader() for _ in range(options.n)]

    @property
    def _separates(self) -> bool:
        if self.separation == "auto" and self._is_held_to_grammar:
            return self._has_room_for_thought  # else the grammar's own text could pass for one
        return bool(self.separation) and self.place is not None

    @property
    def _has_room_for_thought(self) -> bool:
        is_on = self.options.chat_template_kwargs.get("enable_thinking") or self.place == "inside"
        is_asked = self.separation is True or (self.separation == "auto" and is_on)
        return bool(is_asked) and self.place is not None

    @property
    def _is_held_to_grammar(self) -> bool:
        return bool(self.options.grammar_field or (self.use and self.use.is_required))

    @property
    def _follows_thought(self) -> bool:
        """Even where it stays in the text, since a call that is only thought about is none."""
        return self._separates or bool(self.use and not self._is_held_to_grammar)

    @cached_property
    def _schema(self) -> schemas.Prepared | None:
        given = self.options.json_schema
        return None if given is None else schemas.prepare(given, "json_schema")

    def _text_grammar(self) -> str | None:
        from llguidance import LLMatcher

        if self._schema:
            return schemas.grammar_of(self._schema.schema)
        if self.options.regex is not None:
            return LLMatcher.grammar_from_regex(self.options.regex)
        if self.options.choice:
            choices = " | ".join(map(literal, self.options.choice))
            return LLMatcher.grammar_from_lark(f"start: {choices}")
        if given := self.options.structured_outputs:
            return LLMatcher.grammar_from_lark(_as_lark(given.grammar))
        return None

    def _thought(self, lark: Lark) -> str:
        thought = self.tokenizer.dialect.thought
        if not thought or self.place == "after":
            return ""
        rest = lark.text_until(thought.closing)
        if self._separates:  # the parser drops this space, so it is no part of the answer
            rest += r" /\n{1,2}/?"
        if self.place == "inside":
            return rest
        header = literal(thought.header) if thought.header else ""
        return f"({lark.marker(thought.opening)} {header} {rest})?"

    def _calls(self, lark: Lark, use: ToolUse, up_to: Callable[[str], str]) -> str:
        """`up_to` gives the expression for the first marker, and whatever may stand before it."""
        syntax = self.tokenizer.dialect.syntax
        bodies = [
            syntax.grammar(lark, name, use.schema_for_grammar(tool))
            for name, tool in use.callable.items()
        ]
        rest = lark.rule(f"({' | '.join(bodies)}) {lark.marker(syntax.closing)}")
        separator = literal(syntax.separator) if syntax.separator and up_to == lark.marker else ""
        opening = lark.marker if syntax.section else up_to
        calls = f"{opening(syntax.opening)} {rest}"
        if use.is_parallel:
            calls += f" ({separator} {opening(syntax.opening)} {rest})*"
        if syntax.section:
            return f"{up_to(syntax.section[0])} {calls} {lark.marker(syntax.section[1])}"
        return calls


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # its parser raises nothing narrower
        raise InvalidRequest(
            f"structured_outputs has a grammar that is neither Lark nor GBNF: {brief(str(error))}"
        ) from None
