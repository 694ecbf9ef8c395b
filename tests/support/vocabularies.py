"""Small tokenizers of each kind, made by the libraries that make the real ones."""

import io
import json
import string

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.tokenizer.pretrained import load_pretrained
from dllm_backend.tokenizer.tokenizer import Tokenizer

SENTENCES = ["the fox is in the fog , so go . it's a big fig", "f g four twenty one yes no thought"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def ours(folder, tokenizer_type=None, **options):
    pretrained = load_pretrained(Checkpoint.open(str(folder)), tokenizer_type=tokenizer_type)
    return Tokenizer(pretrained, **options)


def clear(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)


def pieces(folder):
    """As Llama 2's: nothing but SentencePiece's own file, with byte fallback."""
    clear(folder)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<mask>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "mask_token": "<mask>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


def word_pieces(folder):
    """As BERT's: nothing but vocab.txt."""
    clear(folder)
    words = sorted({*" ".join(SENTENCES).split(), *string.ascii_lowercase, *"'?!é日", "n't"})
    words += [f"##{end}" for end in (*string.ascii_lowercase, "ing", ".")]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join(special + words))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return folder


def trained(folder, pre_tokenizer, decoder, normalizer=None, **options):
    clear(folder)
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder, backend.normalizer = pre_tokenizer, decoder, normalizer
    special = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False, **options)
    backend.train_from_iterator(SENTENCES, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


def metaspace(folder):
    """As T5's: SentencePiece's spaces, with no bytes."""
    return trained(folder, pre_tokenizers.Metaspace(), decoders.Metaspace())


def word_ends(folder):
    """As CLIP's, where a token marks the end of its word."""
    return trained(
        folder,
        pre_tokenizers.Whitespace(),
        decoders.BPEDecoder(),
        normalizers.Lowercase(),
        end_of_word_suffix="</w>",
    )


def byte_level(folder):
    """Some of its tokens straddle characters, and some added ones are outside its alphabet."""
    clear(folder)
    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [*SENTENCES, "日本語 é 🌍🌎 世界"] * 2
    backend.train_from_iterator(texts, 330, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.add_tokens(["<think>", "two words", "日付"])
    backend.save(str(folder / "tokenizer.json"))
    return folder


KINDS = [byte_level, pieces, metaspace, word_pieces, word_ends]
