"""`LLM` and `generate --model`, held against the server."""

import functools
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from dllm_backend import LLM, StartupError
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.workers.torch_runner import TorchRunner
from dllm_backend.workers.worker import ThreadedWorker
from dllm_client import Client, InvalidRequest, ServerError, Unavailable
from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import eventually, run_cli

PROMPTS = [user("spell 123456"), "<|user|>sort c a b<|assistant|>", [5, 6, 7]]


@pytest.fixture(scope="module")
def llm():
    with LLM(plugins="load.faulty_plugin", max_total_tokens=8192, max_running_requests=32) as llm:
        yield llm


def live(*kinds):
    return [own for own in gc.get_objects() if issubclass(type(own), kinds)]


def made_since(earlier, kind):
    """Weak references to the objects of this class that are not among the earlier ones."""
    known = set(map(id, earlier))
    made = [weakref.ref(own) for own in live(kind) if id(own) not in known]
    assert made
    return made


def stats(llm):
    return llm._client.engine.scheduler.stats


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"temperature": 1.5, "seed": 4, "n": 3, "max_tokens": 12},
        {"regex": "[a-z ]{5}", "logprobs": 2},
        {"stop": ["thousand"], "prompt_logprobs": 0},
    ],
)
def test_it_gives_the_servers_answers(llm, server, parameters):
    def summary(result):
        samples = [(s.text, s.token_ids, s.finish_reason) for s in result.samples]
        return samples, result.num_input_tokens

    def scores(result):
        return [entry.logprob for entry in result.logprobs + result.prompt_logprobs[1:]]

    with Client(server.grpc) as client:
        for prompt, own in zip(PROMPTS, llm.generate(PROMPTS, **parameters), strict=True):
            served = client.generate(prompt, **parameters)
            assert summary(own) == summary(served)
            assert scores(own) == pytest.approx(scores(served), abs=1e-3)


def test_streams_and_embeddings(llm, server):
    texts = [f"text {number}" for number in range(2100)]  # more than one request may hold
    with Client(server.grpc) as client:
        ours, served = ([c.text for c in own.stream(PROMPTS[0])] for own in (llm, client))
        assert ours == served and len(ours) == 2
        vectors = llm.embed(texts)
        assert len(vectors) == 2100
        assert vectors[-1] == pytest.approx(client.embed(texts[-1])[0], abs=1e-4)
    assert any(chunk.canvas for chunk in llm.stream(PROMPTS[0], canvas=True))


def test_2000_prompts_are_held_a_few_at_a_time(llm, monkeypatch):
    engine, held = llm._client.engine, []
    add = engine.router.add
    monkeypatch.setattr(
        engine.router, "add", lambda *own: (add(*own), held.append(len(engine.router.listeners)))
    )
    results = llm.generate([user(f"parity {number % 10}") for number in range(2000)])
    assert [result.text for result in results] == ["even", "odd"] * 1000
    assert 32 <= max(held) <= 64
    assert llm.generate([]) == []


def test_a_long_list_is_tokenized_once(llm):
    with mock.patch.object(
        Tokenizer, "encode_chat", autospec=True, side_effect=Tokenizer.encode_chat
    ) as encode:
        results = llm.generate([user("spell 3")] * 100)
    assert (encode.call_count, {result.text for result in results}) == (100, {"three"})


def test_it_takes_what_the_client_takes_and_more_than_a_tensor_may_hold(llm, server):
    chat = ({"role": "user", "content": ({"type": "text", "text": "spell 7"},)},)
    parameters = {"json_schema": {"enum": ("seven", 8)}, "logit_bias": {5: -1}, "logprobs": 1}
    with Client(server.grpc) as client:
        (own,), served = llm.generate([chat], **parameters), client.generate(chat, **parameters)
    assert own.text == served.text and len(own.logprobs) == len(own.token_ids)
    for ours, theirs in zip(own.logprobs, served.logprobs, strict=True):
        assert (ours.token, ours.bytes, ours.text_offset) == (
            theirs.token,
            theirs.bytes,
            theirs.text_offset,
        )
    (large,) = llm.generate([[{**user("spell 7")[0], "note": "x" * (5 << 20)}]])
    assert large.text == "seven"
    deep = functools.reduce(lambda inner, _: [inner], range(100), [])
    for bad, named in ((object(), "can't be written as JSON"), (deep, "nested more than 64")):
        with pytest.raises(InvalidRequest, match=named):
            llm.generate(["x"], chat_template_kwargs={"a": bad})


def test_threads_get_their_own_answers(llm):
    def ask(letter):
        return {result.text for result in llm.generate([user(f"sort {letter} a")] * 70)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, "bcd")) == [{"a b"}, {"a c"}, {"a d"}]


@pytest.mark.parametrize(("bad", "named"), [("x" * 9000, "the prompt has"), (None, "a prompt is")])
def test_a_bad_prompt_is_named_before_any_work(llm, bad, named):
    passes = stats(llm).forward_passes_total
    for count in (3, 500):
        with pytest.raises(InvalidRequest, match=rf"{named}.*prompts\[{count}\]"):
            llm.generate(["x"] * count + [bad], max_tokens=1)
        if count == 3:
            eventually(lambda: not llm._client.engine.router.listeners)
            passes = stats(llm).forward_passes_total
    assert stats(llm).forward_passes_total == passes


def test_errors_are_the_clients(llm):
    with pytest.raises(ServerError, match="internal error"):
        llm.generate(["x"], algorithm="faulty", fault="exception")
    with pytest.raises(Unavailable) as caught:
        llm.generate(["x"], **ENDLESS, timeout_s=0.1)
    assert caught.value.reason == "deadline"
    with pytest.raises(StartupError, match="nearest valid one is 'block_size'"):
        LLM(blocksize=4)


def test_ctrl_c_and_leaving_a_stream_cancel_and_leave_it_usable(llm):
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    main = threading.main_thread().ident

    def interrupt():
        eventually(lambda: stats(llm).requests_running > 1)
        signal.pthread_kill(main, signal.SIGALRM)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["x"] * 200, **ENDLESS)
    signal.signal(signal.SIGALRM, usual)
    next(llm.stream("x", **ENDLESS))
    eventually(lambda: not llm._client.engine.router.listeners and not stats(llm).kv_tokens_in_use)
    assert llm.generate([user("spell 3")])[0].text == "three"


def test_a_dead_engine_and_a_closed_one_say_so_and_closing_frees_the_weights():
    earlier = live(ThreadedWorker)
    with LLM(plugins="load.faulty_plugin", max_total_tokens=8192) as llm:
        (worker,) = made_since(earlier, ThreadedWorker)
        logging.disable()  # a record would hold the traceback, and so the worker
        for parameters in (ENDLESS | {"fault": "scheduler"}, {}):
            with pytest.raises(Unavailable, match="engine_down"):
                llm.generate(["x"], **parameters)
        logging.disable(logging.NOTSET)
    with pytest.raises(Unavailable, match="closed"):
        llm.generate(["x"])
    eventually(lambda: gc.collect() is not None and worker() is None)


def test_the_command_needs_no_server():
    flags = ["--model=bundled:toy", "--max-total-tokens=4096", "--log-requests"]
    result = run_cli("generate", *flags, "--input=-", input="prompt,label\nspell 2,x\nspell 5,y\n")
    assert [json.loads(row)["text"] for row in result.stdout.splitlines()] == ["two", "five"]
    assert result.stderr.count('"outcome": "ok"') == 2
    assert run_cli("generate", flags[0], "sort b a").stdout == "a b\n"
    assert "needs --model" in run_cli("generate", flags[1], "x").stderr
    assert "runs without one" in run_cli("generate", flags[0], "--url=localhost:1", "x").stderr


def test_closing_frees_the_weights_and_the_pool_with_no_help_from_the_collector():
    kinds = (TorchRunner, torch.Tensor)
    earlier = live(*kinds)
    gc.disable()
    try:
        with LLM(max_total_tokens=8192) as llm:
            next(unfinished := llm.stream(user("spell 123456789")))
            parts = [part for kind in kinds for part in made_since(earlier, kind)]
        assert [own for part in parts if (own := part()) is not None] == []
        unfinished.close()
    finally:
        gc.enable()


FORKS = """
import os, sys
from dllm_backend import LLM
from dllm_client import Unavailable

chat = [{"role": "user", "content": "spell 123456789"}]
llm = LLM(max_total_tokens=4096)
next(stream := llm.stream(chat))
if not os.fork():
    for use in (lambda: llm.generate([chat]), lambda: llm.embed("x"), lambda: list(stream)):
        try:
            use()
        except Unavailable as error:
            print(error)
    llm.close()
    with LLM(max_total_tokens=4096) as own:
        print(own.generate([chat])[0].text)
    sys.exit()
print(os.wait()[1], llm.generate([chat])[0].text)
"""


def test_after_a_fork_it_says_to_make_another_and_that_one_works():
    threads = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", FORKS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=threads)
    *refusals, childs, parents = done.stdout.splitlines()
    assert ["make the LLM in the child" in line for line in refusals] == [True] * 3, done.stderr
    assert childs.startswith("one hundred twenty three") and parents == f"0 {childs}"


@pytest.mark.parametrize("prompt", [[{"role": "user", "content": "spell 7"}], [30, 31]])
def test_a_prompt_that_is_not_in_a_list_is_told_so(llm, prompt):
    with pytest.raises(InvalidRequest, match="put this one in a list"):
        llm.generate(prompt)
