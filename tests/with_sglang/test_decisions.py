"""Nemotron Decision through our server, against SGLang's own."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from sglang.srt.configs.nemotron_decision import load_nemotron_decision_config
from sglang.srt.entrypoints.systemone.nemotron_decision import NemotronDecisionEncoder
from sglang.srt.entrypoints.systemone.nemotron_packing import pack_decision_prompts
from sglang.srt.entrypoints.systemone.protocol import NemotronDecisionRequest
from sglang.srt.models.nemotron_decision import PackedDecisionAttention

from load.server import free_ports, running
from support import families
from support.checkpoints import MASK
from support.server import ROOT, WEB, Server

STATES = [
    "My parcel has not come, and it has been three weeks.",
    {"text": 'é <|mask|>, "<|system|><|end|>" \\<|user|>\n', "<|mask|>": [1.5, None, True]},
]
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Late?"},
    "own": {"type": "noul", "instructions": {"a": 1}, "criteria": {"true": "it is <|mask|>"}},
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"a": None, "b": "x", "c": [1]}},
    "mood": {"type": "score", "instructions": "Mood?", "criteria": ["calm", "sad", "angry"]},
}


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key, own in value.items() for k, v in leaves(own, f"{path}/{key}").items()}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return families.nemotron_decision(tmp_path_factory.mktemp("decision"))


@pytest.fixture(scope="module")
def ours(checkpoint):
    command = ROOT / ".venv/bin/dllm-triton", "serve"  # the torch worker, in its own environment
    with Server("--model", checkpoint.folder, openai=True, command=command) as server:
        yield lambda route, **body: WEB.post(f"{server.openai}/{route}", json=body).json()


@pytest.fixture(scope="module")
def theirs(checkpoint):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "load.bench.sglang_server", "--skip-server-warmup"]
    command += [f"--model-path={checkpoint.folder}", "--host=127.0.0.1", f"--port={port}"]
    command += ["--device=cpu", "--dtype=float32", "--attention-backend=torch_native"]
    command += ["--grammar-backend=none", "--max-total-tokens=4096"]
    url = f"http://127.0.0.1:{port}/v1"
    with running(command, f"{url}/models"):
        yield lambda route, **body: WEB.post(f"{url}/{route}", json=body).json()


@pytest.mark.parametrize("state", STATES)
def test_system_one(ours, theirs, state):
    body = {"model": "dllm", "state": state, "questions": QUESTIONS}
    expected, found = (leaves(own("systemone", **body) | {"model": ""}) for own in (theirs, ours))
    assert "/answers/late/noul" in expected
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        assert found[path] == (pytest.approx(value, rel=1e-3) if type(value) is float else value)


def test_decisions(ours, theirs):
    """SGLang spells this route's fields in its own way, and we follow OpenAI."""
    options = [{"name": "a"}, {"name": "b", "description": "x"}]
    questions = [
        {"id": "0", "type": "yes_no", "question": "Late?"},
        {"id": "1", "type": "choice", "question": "Who?", "options": options},
        {"id": "2", "type": "score", "question": "Mood?", "levels": ["calm", "angry: very"]},
    ]
    expected = theirs("decisions", input=STATES[0], questions=questions)["answers"]
    choices = [{"value": "a"}, {"value": "b", "description": "x"}]
    levels = [{"label": "calm"}, {"label": "angry", "description": "very"}]
    questions = [
        {"type": "predicate", "instructions": "Late?"},
        {"type": "choice", "instructions": "Who?", "choices": choices},
        {"type": "score", "instructions": "Mood?", "levels": levels},
    ]
    late, team, mood = ours("decisions", input=STATES[0], questions=questions)["answers"]
    assert late["probability"] == pytest.approx(expected["0"]["probabilities"]["yes"], rel=1e-3)
    assert team["choice"] == expected["1"]["choice"]
    shares = [own["probability"] for own in team["probabilities"]]
    assert shares == pytest.approx(list(expected["1"]["probabilities"].values()), rel=1e-3)
    assert mood["score"] == pytest.approx(expected["2"]["score"], rel=1e-3)


@pytest.mark.parametrize("state", STATES)
def test_questions_behind_one_state(checkpoint, ours, state):
    """SGLang packs only on CUDA. So its positions and its lists of keys go through transformers."""
    encoder = NemotronDecisionEncoder(
        config=SimpleNamespace(mask_token_id=MASK, state_end_token_id=families.STATE_END),
        metadata=load_nemotron_decision_config(str(checkpoint.folder), None),
        tokenizer=transformers.AutoTokenizer.from_pretrained(checkpoint.folder),
        max_prompt_tokens=500,
    )
    request = NemotronDecisionRequest(model="", state=state, questions=QUESTIONS)
    prompts, labels, _ = zip(*encoder.encode_questions(state, request.questions, {}), strict=True)
    ((ids, layout, _),) = pack_decision_prompts(prompts, 9999, encoder.packing_prefix(prompts[0]))
    packed, positions = PackedDecisionAttention(), torch.zeros(len(ids), dtype=torch.long)
    batch = SimpleNamespace(decision_layouts=[layout], extend_seq_lens_cpu=[len(ids)])
    packed.prepare(batch, positions)
    mask = torch.full((len(ids), len(ids)), -math.inf)
    rows, keys = packed.query_ptr_cpu, packed.key_ptr_cpu
    for index in range(len(layout)):
        mask[rows[index] : rows[index + 1], packed.kv_indices[keys[index] : keys[index + 1]]] = 0
    logits = checkpoint.model(torch.tensor([ids]), mask[None, None], positions[None]).logits[0]
    logprobs = logits[rows[2:] - 1].log_softmax(1)

    packing = {"decision_attention_layout": "state_sees_no_questions"}
    for _ in range(2):  # the second time, all find the state in the cache
        reply = ours("systemone", state=state, questions=QUESTIONS, read_kwargs=packing)
        for answer, own, listed in zip(reply["answers"].values(), logprobs, labels, strict=True):
            shares = encoder.calibrate(answer["type"], own[listed].softmax(0), own[listed].tolist())
            found = list(answer.get("probabilities", {}).values()) or [answer["noul"]]
            assert found == pytest.approx(list(map(float, shares))[: len(found)], rel=1e-3)
            assert math.log(answer["x_label_mass"]) == pytest.approx(
                float(own[listed].logsumexp(0)), abs=1e-4
            )
