"""Small checkpoints that write calls in each syntax, with templates of our own in those shapes."""

import json

from support import checkpoints, families, published

THINK = ["<think>", "</think>"]
TAGGED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
SECTIONS = ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"]
SECTIONS += ["<|tool_call_argument_begin|>", "<|tool_call_end|>"]
GEMMAS = ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]


def chatml(calls, result="<tool_response>{{ m.content }}</tool_response>", macros=""):
    return (
        macros + "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    )


def each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


NEW_LINE = "{{ '\\n' if not loop.first }}"
HERMES = chatml(each(NEW_LINE + "<tool_call>\n{{ f | tojson }}\n</tool_call>"))
TAGS = chatml(
    each(
        NEW_LINE + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>"
    )
)
IN_SECTIONS = chatml(
    SECTIONS[0]
    + each(SECTIONS[2] + "{{ c.id }}" + SECTIONS[3] + "{{ f.arguments | tojson }}" + SECTIONS[4])
    + SECTIONS[1],
    result="{{ m.tool_call_id }} gave {{ m.content }}",
)
GEMMA = chatml(
    each("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"),
    result="<|tool_response>{{ write(m.content) }}<tool_response|>",
    macros='{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ ',' if not loop.first }}{{ k }}:"
    "{{ write(v[k]) }}{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}"
    "{{ ',' if not loop.first }}{{ write(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}"
    "{% endmacro %}",
)
# The model, its template, its ordinary markers and its special ones.
DIALECTS = {
    "hermes": (checkpoints.sdar, HERMES, TAGGED + THINK + FIM, []),
    "hermes in plain text": (families.a2d, HERMES, [], []),
    "no tools in the template": (checkpoints.llama, published.CHATML, [], []),
    "tags": (families.sdar_moe, TAGS, TAGGED + THINK, []),
    "sections": (families.llada22, IN_SECTIONS, SECTIONS, []),
    "gemma": (families.diffusion_gemma, GEMMA, [], [*GEMMAS, "<|channel>", "<channel|>"]),
}


def make(folder, name):
    model, template, ordinary, special = DIALECTS[name]
    checkpoint = model(folder)
    has_mask = model not in (checkpoints.llama, families.diffusion_gemma)
    published.write_tokenizer(
        folder,
        [*published.QWEN_MARKERS, "<|mask|>", *ordinary, *special],
        plain=ordinary,
        tokenizer_class="PreTrainedTokenizerFast",
        chat_template=template,
        mask_token="<|mask|>" if has_mask else None,
    )
    stored = json.loads((folder / "tokenizer.json").read_text())
    for token in stored["added_tokens"]:
        token["special"] = token["content"] not in ordinary
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "generation_config.json").write_text('{"eos_token_id": [302]}')
    return checkpoint


def tool(name, strict=None, required=None, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": f"The tool {name}.", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def called(name, **arguments):
    return {
        "id": "c1",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }


INTEGER = {"type": "integer"}
ARITHMETIC = [tool("add", a=INTEGER, b=INTEGER), tool("multiply", a=INTEGER, b=INTEGER)]
