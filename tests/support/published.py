"""Checkpoints with the traits of the published ones that a checkpoint of our own would lack.

Each function names its traits. The vocabulary is tiny, so the ids differ from the real ones, and
whatever a family assumes about them is wrong here.
"""

import json

import tokenizers

from support import checkpoints, families, vocabularies

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
FIRST_MARKER = 300
SLOW_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_size = 1

    def get_vocab(self):
        return {"a": 0}
"""


def edit(file, **changes):
    """None removes a key."""
    values = (json.loads(file.read_text()) if file.exists() else {}) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def write_tokenizer(folder, markers, *, as_json=True, plain=(), **config):
    vocabularies.clear(folder)
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(vocabularies.SENTENCES, FIRST_MARKER, 1, show_progress=False)
    assert backend.get_vocab_size() == FIRST_MARKER
    if as_json:
        backend.add_special_tokens(markers)
        backend.save(str(folder / "tokenizer.json"))
    else:
        backend.save_model(str(folder))
    added = {
        index: {"content": marker, "special": marker not in plain, "normalized": False}
        for index, marker in enumerate(markers, FIRST_MARKER)
    }
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added, **config)
    edit(folder / "config.json", mask_token_id=None, eos_token_id=FIRST_MARKER)


def own_tokenizer_class(folder):
    (folder / "tokenization_own.py").write_text(SLOW_TOKENIZER)
    return {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}


def sdar(folder):
    """vocab.json and merges.txt, a slow tokenizer on offer, and a mask that only it names."""
    checkpoints.sdar(folder)
    write_tokenizer(
        folder,
        [*QWEN_MARKERS, "<|MASK|>"],
        as_json=False,
        plain=["<|MASK|>"],
        tokenizer_class="Qwen2Tokenizer",
        mask_token="<|MASK|>",
        **own_tokenizer_class(folder),
    )
    (folder / "chat_template.jinja").write_text(CHATML)
    edit(folder / "generation_config.json", eos_token_id=[FIRST_MARKER + 2, FIRST_MARKER])
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Model"})
    (folder / "modeling_own.py").write_text("import flash_attn")
    return "<|im_end|>", "<|MASK|>"


def dream(folder):
    """A tokenizer class that is only checkpoint code, and no end of turn among the stop tokens."""
    families.dream(folder)
    write_tokenizer(
        folder,
        [*QWEN_MARKERS, "<|mask|>"],
        as_json=False,
        tokenizer_class="Own",
        mask_token="<|mask|>",
        chat_template=CHATML,
        **own_tokenizer_class(folder),
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": 300, "mask_token_id": null}')
    return "<|im_end|>", "<|mask|>"


def diffucoder(folder):
    """Dream's files, with a token that pads an answer and that no config names."""
    dream(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {FIRST_MARKER + 4: {"content": "<|dlm_pad|>", "special": True, "normalized": False}}
    edit(
        folder / "tokenizer_config.json",
        added_tokens_decoder=config["added_tokens_decoder"] | added,
    )
    return "<|dlm_pad|>", "<|mask|>"


def llada(folder):
    """The same stop tokens, a mask that only the config names, and a template that trims and
    always opens an answer.
    """
    families.llada(folder)
    template = (
        "{% for m in messages %}<|head|>{{ m.role }}\n\n{{ m.content | trim }}<|eot_id|>"
        "{% endfor %}<|head|>assistant\n\n"
    )
    markers = ["<|endoftext|>", "<|head|>", "<|eot_id|>", "<|mdm_mask|>"]
    write_tokenizer(folder, markers, eos_token="<|endoftext|>", chat_template=template)
    edit(folder / "config.json", mask_token_id=FIRST_MARKER + 3)
    edit(folder / "generation_config.json", eos_token_id=FIRST_MARKER)
    return "<|eot_id|>", "<|mdm_mask|>"


def llada22(folder):
    """tokenizer.json under a class that is checkpoint code, and no stop token in any config."""
    families.llada22(folder)
    template = (
        "{% for m in messages %}<role>{{ m.role }}</role>{{ m.content }}<|role_end|>{% endfor %}"
        "{% if add_generation_prompt %}<role>assistant</role>{% endif %}"
    )
    write_tokenizer(
        folder,
        ["<|endoftext|>", "<role>", "</role>", "<|role_end|>", "<|mask|>"],
        tokenizer_class="Own",
        eos_token="<|endoftext|>",
        mask_token="<|mask|>",
        chat_template=template,
        **own_tokenizer_class(folder),
    )
    edit(folder / "config.json", eos_token_id=None)
    return "<|role_end|>", "<|mask|>"


def diffusion_gemma(folder):
    """Its answers open with a channel, whose name is plain text between two special tokens."""
    families.diffusion_gemma(folder)
    template = (
        "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
    )
    markers = ["<eos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    write_tokenizer(
        folder,
        markers,
        eos_token="<eos>",
        chat_template=template,
        tokenizer_class="PreTrainedTokenizerFast",
    )
    (folder / "generation_config.json").unlink()
    return "<turn|>", None


MAKERS = [sdar, dream, llada, llada22, diffusion_gemma]
