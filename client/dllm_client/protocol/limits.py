"""How large each input may be. docs/operations.md has the same figures as a table.

They are in this package because the gateway checks some of them, and can't import the server.
"""

import re

INPUT_BYTES = 4 << 20  # a tensor, or a gateway's body
BYTES_WITH_IMAGES = 60 << 20  # just under what Triton takes over HTTP
IMAGE_BYTES = 32 << 20
IMAGE_PIXELS = 1 << 26  # a phone's usual largest is 50 million
JSON_DEPTH = 64
JSON_CONTAINERS = 1 << 18  # lists and objects, which cost the most to parse
JSON_KEYS = 1 << 17  # which cost nearly as much
JSON_VALUES = 1 << 21  # what INPUT_BYTES could hold; only JSON with images has room for more

TOKENIZED = 1 << 19  # tokens from a text that is not a prompt, and so has no max_model_len
MESSAGES = 4096
EMBEDDING_INPUTS = 2048
SAMPLES = 128
ECHO_BYTES = 32 << 20  # text_input times n
STOP_STRINGS, STOP_CHARACTERS = 64, 1024
LISTED_TOKENS = 256  # in a list of ids, and the alternatives of a log-probability
LOGPROB_ENTRIES = 1 << 20  # in one answer
SCORED_UNDER_FULL_ATTENTION = 1024  # tokens: each takes a pass over all of them
BIASED_TOKENS = 1024
LABELS, LABEL_CHARACTERS = 128, 256
TOOLS = 512
GRAMMAR_CHARACTERS = 1 << 18
OPTIONAL_PROPERTIES = 1000  # of one object: compiling takes time by their square
CHOICES, CHOICE_CHARACTERS = 1024, 1024
DRAFTS = 16
SALT_CHARACTERS = 1024

GATEWAY_PROMPTS = 128
GATEWAY_QUESTIONS = 64
GATEWAY_AT_ONCE = 64  # of one call's prompts: half of the default max_running_requests
STORED_BYTES = 128 << 20  # of responses, for each API key

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_RUN = re.compile(rb'(?:[^"]++|%b){1,4096}' % _STRING.pattern, re.DOTALL)


def check_json_values(text: bytes, name: str) -> None:
    """Parsing takes time and memory for each value, so their punctuation is counted first."""
    if len(text) > INPUT_BYTES and sum(map(text.count, (b",", b"[", b"{"))) > JSON_VALUES:
        raise ValueError(f"{name} has too much beside its images: at most {INPUT_BYTES} bytes")
    if _brackets(text) <= JSON_CONTAINERS and text.count(b":") <= JSON_KEYS:
        return
    brackets = keys = 0
    for run in _RUN.finditer(text):  # a part at a time, since each call holds the GIL
        outside_strings = _STRING.sub(b"", run[0])
        brackets, keys = brackets + _brackets(outside_strings), keys + outside_strings.count(b":")
        if brackets > JSON_CONTAINERS:
            raise ValueError(f"{name} has more than {JSON_CONTAINERS} lists and objects")
        if keys > JSON_KEYS:
            raise ValueError(f"{name} has more than {JSON_KEYS} keys")


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")
