"""Adapters, new weights and rollouts, through tritonserver and its gateway."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from dllm_client import Client, InvalidRequest, Unavailable
from dllm_client.gateway.admin import PATHS
from dllm_client.protocol.results import TokenLogprob
from support import checkpoints
from support.adapters import adapt
from support.oracle import decode, random_prompt
from support.rollouts import replay
from support.server import ROOT, WEB, Server, eventually, run_cli
from support.weights import saved

ADMIN_KEY, API_KEY = "the-admins-key", "a-callers-key"
PROMPT, OPTIONS = random_prompt(37, 0), {"max_tokens": 15, "ignore_eos": True}


def expected(model):
    return decode(model, PROMPT, 15, stops=()).tokens


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    own = {k: adapt(checkpoints.sdar(folder / "base"), folder / k, ord(k)) for k in "abc"}
    new = checkpoints.sdar(folder / "base")
    checkpoints.randomize(new.model, seed=1)
    new.folder = saved(new.folder, "new", new.model.state_dict())
    return own | {"base": checkpoints.sdar(folder / "base"), "new": new}


@pytest.fixture(scope="module")
def server(models):
    """One adapter is named by a flag, and the other as in Triton's vLLM backend."""
    repository = models["base"].folder.with_name("repository")
    flags = "--model", models["base"].folder, "--lora-modules", f"a={models['a'].folder}"
    assert run_cli("export", repository, *flags).returncode == 0
    (repository / "dllm/1/multi_lora.json").write_text('{"b": "../../../b"}')
    keys = {"DLLM_ADMIN_KEY": ADMIN_KEY, "DLLM_API_KEY": API_KEY}
    with Server("--model-repository", repository, env=keys, openai=True) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc, api_key=API_KEY) as client:
        yield client


def admin(server, route, key=ADMIN_KEY, status=200, **fields):
    url, headers = server.openai.removesuffix("/v1") + route, {"Authorization": f"Bearer {key}"}
    response = WEB.post(url, headers=headers, json=fields or None)
    assert response.status_code == status, response.text
    return response.json()


def sdk(server):
    return openai.OpenAI(base_url=server.openai, api_key=API_KEY, max_retries=0)


def through_the_gateway(server, model):
    extra = {"ignore_eos": True, "return_token_ids": True}
    answer = sdk(server).completions.create(
        model=model, prompt=PROMPT, max_tokens=15, extra_body=extra
    )
    assert answer.model == model
    return answer.choices[0].token_ids


def test_two_adapters_and_their_base_at_once(server, client, models):
    names = ["a", None, "b"] * 4
    answers = {name: expected(models[name or "base"].model) for name in names[:3]}
    with ThreadPoolExecutor(len(names)) as pool:
        found = pool.map(lambda name: client.generate(PROMPT, lora_name=name, **OPTIONS), names)
        assert [own.token_ids for own in found] == [answers[name] for name in names]
    assert len(set(map(tuple, answers.values()))) == 3
    base, *others = sdk(server).models.list()
    assert [(own.id, own.parent) for own in others] == [("a", base.id), ("b", base.id)]
    assert [through_the_gateway(server, name) for name in ("a", base.id, "b")] == [
        *answers.values()
    ]
    with pytest.raises(InvalidRequest, match="lora_name is 'z'"):
        client.generate(PROMPT, lora_name="z")


def test_adapters_load_and_unload(server, models):
    fields = {"lora_name": "c", "lora_path": str(models["c"].folder)}
    admin(server, "/v1/load_lora_adapter", **fields)
    assert through_the_gateway(server, "c") == expected(models["c"].model)
    fields["lora_path"] = str(models["a"].folder)
    assert "load_inplace" in str(admin(server, "/v1/load_lora_adapter", status=400, **fields))
    admin(server, "/v1/load_lora_adapter", load_inplace=True, **fields)
    assert through_the_gateway(server, "c") == expected(models["a"].model)
    admin(server, "/v1/unload_lora_adapter", lora_name="c")
    with pytest.raises(openai.NotFoundError):
        through_the_gateway(server, "c")


def test_a_batch_never_mixes_two_versions_of_an_adapter(server, client, models, tmp_path):
    def load(version):
        fields = {"lora_name": "d", "lora_path": str(models[version].folder)}
        admin(server, "/v1/load_lora_adapter", load_inplace=True, **fields)

    def batch(lines):
        line = json.dumps({"input_ids": PROMPT, "lora_name": "d", "max_tokens": 2})
        (tmp_path / "in.jsonl").write_text(f"{line}\n" * lines)
        flags = "--url", server.http, "--output", tmp_path / "out.jsonl"
        env = os.environ | {"DLLM_API_KEY": API_KEY}
        return run_cli("generate", "--input", tmp_path / "in.jsonl", *flags, env=env)

    load("a")
    assert batch(1).returncode == 0
    first = json.loads((tmp_path / "out.jsonl").read_text())
    load("b")
    assert "holds the results of the adapter 'd'" in batch(2).stderr
    with pytest.raises(InvalidRequest, match="model_changed: the adapter 'd'"):  # within a run
        client.generate(PROMPT, lora_name="d", expected_lora_fingerprint=first["lora_fingerprint"])
    load("a")
    assert "1 of them from an earlier run; 0 failed" in batch(2).stderr
    admin(server, "/v1/unload_lora_adapter", lora_name="d")


def test_new_weights_under_load_fail_no_request(server, client, models):
    answers, seen = {name: expected(models[name].model) for name in ("base", "new")}, []

    def update(name):
        path = str(models[name].folder)
        reply = admin(server, "/update_weights_from_disk", model_path=path, weight_version=name)
        assert reply["success"] and reply["weight_version"] == name

    def keep_updating():
        for name in ["new", "base"] * 5:
            update(name)
            eventually(lambda name=name: seen[-4:] == [name] * 4, 60, 0.01)

    def keep_asking():
        while not updates.done():
            answer = client.generate(PROMPT, **OPTIONS)
            seen.append(answer.stats.weight_version)
            assert answer.token_ids == answers[answer.stats.weight_version]

    update("base")
    with ThreadPoolExecutor(9) as pool:
        updates = pool.submit(keep_updating)
        for job in [*(pool.submit(keep_asking) for _ in range(8)), updates]:
            job.result()
    refusal = admin(
        server, "/update_weights_from_disk", status=400, model_path=str(models["a"].folder)
    )
    assert "nothing has changed" in refusal["error"]["message"]
    assert client.generate(PROMPT, **OPTIONS).token_ids == answers["base"]


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_pause(server, client, mode):
    options = {"max_tokens": 900, "ignore_eos": True, "threshold": 1}
    chunks = client.stream(PROMPT, **options)
    tokens = list(next(chunks).token_ids)
    with ThreadPoolExecutor(1) as pool:
        try:
            assert admin(server, f"/pause?mode={mode}")["is_paused"]
            with pytest.raises(Unavailable, match="deadline"):
                client.generate(PROMPT, timeout_s=0.3)
            held = pool.submit(client.generate, PROMPT, **options)
        finally:
            admin(server, "/resume")
        if mode == "abort":
            with pytest.raises(Unavailable, match=r"^paused"):
                list(chunks)
        else:
            assert tokens + [t for own in chunks for t in own.token_ids] == held.result().token_ids


def test_sleep_wake_and_a_reset(server, client):
    before = client.generate(PROMPT, **OPTIONS)
    assert admin(server, "/sleep?level=1")["is_sleeping"]
    assert admin(server, "/wake_up?tags=weights")["is_sleeping"]
    with pytest.raises(openai.InternalServerError, match="asleep") as error:
        through_the_gateway(server, "a")
    assert not admin(server, "/wake_up?tags=kv_cache")["is_sleeping"]
    after = [client.generate(PROMPT, **OPTIONS) for _ in range(2)]
    admin(server, "/reset_prefix_cache")
    after.append(client.generate(PROMPT, **OPTIONS))
    assert [own.stats.cached_tokens for own in after] == [0, 32, 0]
    assert all(own.token_ids == before.token_ids for own in after)
    assert error.value.status_code == 503
    assert "level" in str(admin(server, "/sleep?level=3", status=400))


def infer(server, parameters, key):
    tensors = [tritonclient.http.InferInput("sampling_parameters", [1], "BYTES")]
    tensors[0].set_data_from_numpy(np.array([json.dumps(parameters)], object))
    with tritonclient.http.InferenceServerClient(server.http.removeprefix("http://")) as triton:
        result = triton.infer("dllm_sync", tensors, parameters={"api_key": key})
    return json.loads(result.as_numpy("text_output")[0])


def test_only_the_admin_key_changes_anything(server, client, models):
    path = str(models["new"].folder)
    call = {"call": "update_weights_from_disk", "model_path": path}
    version = client.generate(PROMPT, max_tokens=1).stats.weight_version
    for key in (API_KEY, "another"):
        for route in PATHS:
            admin(server, route, key, 401, model_path=path)
        with pytest.raises(InferenceServerException, match="unauthorized"):
            infer(server, {"admin": call}, key)
    for body in ({"admin": call}, {"lora_name": path}, {"lora_path": path}):
        with pytest.raises(openai.BadRequestError):
            sdk(server).completions.create(model="dllm", prompt="a", extra_body=body)
    with pytest.raises(openai.NotFoundError):
        through_the_gateway(server, str(models["c"].folder))
    assert infer(server, {"admin": {"call": "resume"}}, ADMIN_KEY)["weight_version"] == version
    assert ADMIN_KEY not in server.log
    tritons = [own for own in server.descendants() if own.name().startswith("triton")]
    assert tritons and not any(ADMIN_KEY in str(own.environ()) for own in tritons)


def test_with_no_admin_key_the_routes_are_off(agent_server):
    assert "DLLM_ADMIN_KEY" in str(admin(agent_server, "/pause", status=403))
    with pytest.raises(InferenceServerException, match="started without DLLM_ADMIN_KEY"):
        infer(agent_server, {"admin": {"call": "pause"}}, "any")


@pytest.mark.parametrize("stream", [False, True])
def test_rollouts_replay_from_each_way_in(server, client, models, stream):
    options = {"temperature": 1.5, "seed": 4, "max_tokens": 10}
    extra = {"emit_full_blocks": True, "logprobs_mode": "processed_logprobs", "threshold": 0.2}
    chat, model = [{"role": "user", "content": "spell 7"}], models["a"].model
    options |= {"model": "a", "stream": stream, "extra_body": extra | {"return_token_ids": True}}
    answer = sdk(server).chat.completions.create(messages=chat, logprobs=True, **options)
    parts = list(answer) if stream else [answer]
    prompt, choices = parts[0].prompt_token_ids, [part.choices[0] for part in parts]
    tokens = [token for own in choices for token in own.token_ids]
    listed = [entry for own in choices for entry in own.logprobs.content]
    entries = [
        TokenLogprob(token, "", own.logprob, own.step, [], block=own.block, entropy=own.entropy)
        for token, own in zip(tokens, listed, strict=True)
    ]
    logprobs, entropies = replay(model, prompt, entries, 4, 1.5)
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-3)
    assert [entry.entropy for entry in entries] == pytest.approx(entropies, abs=1e-3)
    assert len(tokens) > 10 and choices[-1].weight_version

    figures = [
        (entry.block, entry.step, pytest.approx(entry.entropy, abs=1e-3)) for entry in entries
    ]
    answer = sdk(server).completions.create(prompt=prompt, logprobs=0, **options)
    choices = [part.choices[0] for part in (answer if stream else [answer])]
    assert choices[0].prompt_token_ids == prompt
    columns = ((own.logprobs.block, own.logprobs.step, own.logprobs.entropy) for own in choices)
    assert [row for own in columns for row in zip(*own, strict=True)] == figures
    extra |= {"temperature": 1.5, "seed": 4, "max_tokens": 10, "lora_name": "a", "logprobs": 0}
    direct = client.generate(chat, **extra)
    assert [(own.block, own.step, own.entropy) for own in direct.logprobs] == figures


def test_the_examples_reward_rises(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/grpo.py",
        "--steps=60",
        "--plot",
        tmp_path / "a.png",
    ]
    first, *steps, last = subprocess.check_output(command, text=True).splitlines()
    rewards = [float(line.split()[-1]) for line in steps]
    assert (first, last) == ("before: a c m q x", "after: a c m")
    assert sum(rewards[-10:]) / 10 > sum(rewards[:10]) / 10 + 0.15
    assert (tmp_path / "a.png").stat().st_size
