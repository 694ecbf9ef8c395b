"""A plugin that plays an agent's model: it has a file read, and then says what the file held."""

import json
import os
import re
from functools import cache

import tokenizers

from support.scripted import Scripted

OPENING = "<|im_start|>assistant\n"


@cache
def tokenizer():
    return tokenizers.Tokenizer.from_file(os.environ["SCRIPTED_TOKENIZER"])


def answer_to(prompt):
    if results := re.findall(r"<tool_response>(.*?)</tool_response>", prompt, re.S):
        found = re.search(r"secret-\w+", results[-1])
        return f"The note says {found[0] if found else repr(results[-1])}."
    folder = re.search(r"working directory: (\S+)|$", prompt)[1]
    calls = {
        "exec_command": {"cmd": "cat notes.txt"},
        "Read": {"file_path": f"{folder}/notes.txt"},
        "read_notes": {},
    }
    for name, arguments in calls.items():
        if f'"name": "{name}"' in prompt:
            return (
                f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
            )
    return "Hello."


class ScriptedAgent(Scripted):
    name = "scripted_agent"

    def guess(self, tokens, leftover, count):
        text = tokenizer().decode(list(tokens), skip_special_tokens=False)
        prompt, _, written = text.rpartition(OPENING)
        thought = "" if written.startswith("<think>\n\n") else "<think>\nLet me see.\n</think>\n\n"
        written = written.removeprefix("<think>\n\n</think>\n\n")
        rest = f"{thought}{answer_to(prompt)}<|im_end|>".removeprefix(written)
        return (tokenizer().encode(rest).ids + [5] * count)[:count]
