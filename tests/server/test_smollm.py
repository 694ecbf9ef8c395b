"""Real weights through the whole stack."""

import pytest
import torch
import transformers

from dllm_client import Client
from support import checkpoints
from support.engine import user
from support.oracle import decode_causal
from support.server import Server

PROMPTS = [
    "What is the capital of France?",
    "Repeat exactly: 🎉🚀🌍 party 🎉🚀🌍",
    "Repeat exactly: 你好世界，こんにちは",
]


@pytest.fixture(scope="module")
def smollm_server():
    with Server("--model", checkpoints.SMOLLM) as server:
        yield server


@pytest.fixture(scope="module")
def theirs():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoints.SMOLLM, dtype=torch.float32
    )
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(
        checkpoints.SMOLLM
    )


def test_streamed_text_equals_transformers_generate(smollm_server, theirs):
    (model, tokenizer), texts = theirs, []
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template(user(prompt), add_generation_prompt=True)["input_ids"]
        expected = decode_causal(model, ids, 40).tokens
        texts.append(tokenizer.decode(expected, skip_special_tokens=True))
        for url in (smollm_server.grpc, smollm_server.http):
            with Client(url) as client:
                chunks = list(client.stream(user(prompt), max_tokens=40))
            assert [token for chunk in chunks for token in chunk.token_ids] == expected
            assert "".join(chunk.text for chunk in chunks) == texts[-1]
            assert not any("\ufffd" in chunk.text for chunk in chunks[:-1])
    assert "Paris" in texts[0] and "🎉" in texts[1] and "世界" in texts[2]


def test_embeddings_equal_transformers(smollm_server, theirs):
    model, tokenizer = theirs
    with Client(smollm_server.grpc) as client:
        for prompt, vector in zip(PROMPTS, client.embed(PROMPTS), strict=True):
            mean = (
                model.model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0].mean(0)
            )
            assert vector == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
