"""SmolLM2's real weights through the whole stack, against transformers and lm-eval."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers

from dllm_client import Client
from support.checkpoints import SMOLLM
from support.engine import user
from support.oracle import decode_causal
from support.server import WEB, Server

PROMPTS = [
    "What is the capital of France?",
    "Repeat exactly: 🎉🚀🌍 party 🎉🚀🌍",
    "Repeat exactly: 你好世界，こんにちは",
]
QUESTIONS = [
    {
        "text": "The capital of France is",
        "choices": ["Paris", "a river in Spain", "Köln"],
        "gold": 0,
    },
    {"text": "Two plus two equals", "choices": ["seven", "four"], "gold": 1},
    {"text": "Once upon a", "choices": ["time", "table"], "gold": 0},
]
TASK = {
    "task": "small",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "multiple_choice",
}
TASK |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"}
EVALUATE = """
import gc, json, sys
gc.disable()  # it is nearly all imports
import lm_eval.evaluator, lm_eval.tasks
lm_eval.evaluator.add_env_info = lambda results: None  # it would run `pip list` for each model
task, models = map(json.loads, sys.argv[1:])
options = {"device": "cpu", "task_manager": lm_eval.tasks.TaskManager(include_defaults=False)}
runs = [lm_eval.simple_evaluate(*model, [dict(task)], **options) for model in models]
samples = [run["samples"]["small"] for run in runs]
print(json.dumps([[own for s in run for own in s["filtered_resps"]] for run in samples]))
gc.freeze()
"""


@pytest.fixture(scope="module")
def smollm():
    with Server("--model", SMOLLM, "--max-total-tokens=8192", openai=True) as server:
        yield server


@pytest.fixture
def api(smollm):
    with openai.OpenAI(base_url=smollm.openai, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def model():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return model.requires_grad_(False)


def test_streamed_text_equals_transformers_generate(smollm, model, tokenizer):
    texts = []
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template(user(prompt), add_generation_prompt=True)["input_ids"]
        expected = decode_causal(model, ids, 40).tokens
        texts.append(tokenizer.decode(expected, skip_special_tokens=True))
        for url in (smollm.grpc, smollm.http):
            with Client(url) as client:
                chunks = list(client.stream(user(prompt), max_tokens=40))
            assert [token for chunk in chunks for token in chunk.token_ids] == expected
            assert "".join(chunk.text for chunk in chunks) == texts[-1]
            assert not any("\ufffd" in chunk.text for chunk in chunks[:-1])
    assert "Paris" in texts[0] and "🎉" in texts[1] and "世界" in texts[2]


def test_embeddings_equal_transformers(smollm, model, tokenizer):
    with Client(smollm.grpc) as client:
        for prompt, vector in zip(PROMPTS, client.embed(PROMPTS), strict=True):
            mean = (
                model.model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0].mean(0)
            )
            assert vector == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)


def test_lm_eval_scores_as_with_its_own_model(smollm, tmp_path):
    (packages,) = Path(sys.prefix, "lm-eval").glob("lib/*/site-packages")  # from the Makefile
    (data := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = TASK | {
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    }
    ours = f"model={SMOLLM},base_url={smollm.openai}/completions"
    models = [
        ["hf", f"pretrained={SMOLLM},dtype=float32"],
        ["local-completions", f"{ours},tokenizer_backend=huggingface"],
        ["local-completions", f"{ours},tokenizer_backend=remote"],
    ]
    result = subprocess.run(
        [sys.executable, "-c", EVALUATE, json.dumps(task), json.dumps(models)],
        env=os.environ | {"PYTHONPATH": str(packages), "HF_DATASETS_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    expected, *served = json.loads(result.stdout.splitlines()[-1])
    assert len(expected) == 7 and {is_greedy for _, is_greedy in expected} == {True, False}
    for scores in served:
        assert scores == [[pytest.approx(value, abs=1e-3), greedy] for value, greedy in expected]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_tokens", [False, True])
def test_echo(api, tokenizer, stream, as_tokens):
    text = "One, two, three,"
    prompt = tokenizer.encode(text) if as_tokens else text
    options = {"model": "dllm", "prompt": prompt, "echo": True, "stream": stream}
    response = api.completions.create(**options, logprobs=1, max_tokens=2)
    parts = [chunk.choices[0] for chunk in (response if stream else [response])]
    tokens = [token for part in parts for token in part.logprobs.tokens]
    assert "".join(part.text for part in parts) == "".join(tokens) == f"{text} four,"
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    assert offsets == [len("".join(tokens[:index])) for index in range(len(tokens))]
    assert [value is None for value in parts[0].logprobs.token_logprobs[:2]] == [True, False]
    bare = api.completions.create(**options | {"stream": False}, max_tokens=0)
    assert (bare.choices[0].text, bare.usage.completion_tokens) == (text, 0)


def test_tokenizing(smollm, tokenizer):
    def post(route, **body):
        return WEB.post(smollm.openai.replace("/v1", route), json=body).json()

    text = "Grüße<|im_end|> 🌍"
    tokens = tokenizer.encode(text)
    assert post("/tokenize", prompt=text) == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 8192,
    }
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    chat = tokenizer.apply_chat_template(user("hi"), add_generation_prompt=True, return_dict=False)
    assert post("/tokenize", messages=user("hi"))["tokens"] == chat
    assert "token ids are 0 to" in post("/detokenize", tokens=[10**6])["error"]["message"]


def test_decisions_are_the_probabilities_of_their_slots(api, model, tokenizer):
    review, options = "What a dull film.", "A. good\nB. bad: dull\nC. true"

    def masses(question, labels, lead="Answer:"):
        chat = [*user(f"{review}\n\n{question}"), {"role": "assistant", "content": lead}]
        tokens = tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)
        with torch.inference_mode():
            shares = model(torch.tensor([tokens])).logits[0, -1].softmax(-1)
        spellings = [
            [tokenizer.encode(s + word) for word in own for s in ("", " ")] for own in labels
        ]
        return [sum(float(shares[t[0]]) for t in own if len(t) == 1) for own in spellings]

    choices = [{"value": "good"}, {"value": "bad", "description": "dull"}, {"value": True}]
    predicate, choice, score, many = (
        api.with_options(timeout=200)
        .decisions.create(
            model="dllm",
            input=review,
            questions=[
                {"type": "predicate", "instructions": "Is it praise?", "name": "praise"},
                {"type": "choice", "instructions": "Which?", "choices": choices},
                {"type": "score", "instructions": "Rate.", "levels": [{"label": x} for x in "xyz"]},
                {
                    "type": "choice",
                    "instructions": "?",
                    "choices": [{"value": f"v{n}"} for n in range(27)],
                },
            ],
        )
        .answers
    )
    yes, no = masses("Is it praise?\nAnswer yes or no.", [["yes", "Yes"], ["no", "No"]])
    assert (predicate.name, predicate.probability) == (
        "praise",
        pytest.approx(yes / (yes + no), abs=1e-3),
    )
    own = masses(f"Which?\n{options}\nAnswer with the label of one option.", "ABC")
    assert [p.probability for p in choice.probabilities] == pytest.approx(
        [x / sum(own) for x in own], abs=1e-3
    )
    assert choice.confidence == pytest.approx(max(own), abs=1e-3)
    assert choice.choice == choices[own.index(max(own))]["value"]
    assert score.score == pytest.approx(sum(p.value * p.probability for p in score.probabilities))
    assert len({p.probability for p in many.probabilities}) == 27
    assert sum(p.probability for p in many.probabilities) == pytest.approx(1)


def test_a_diffusion_model_decides_too(server):
    question = {"type": "predicate", "instructions": "odd?"}
    with openai.OpenAI(
        base_url=server.openai, api_key="none", _strict_response_validation=True
    ) as api:
        decision = api.decisions.create(model="dllm", input="parity 7", questions=[question])
    assert 0 < decision.answers[0].probability < 1 and decision.usage.output_tokens == 1
