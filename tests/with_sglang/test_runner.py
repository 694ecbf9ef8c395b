import shutil

import psutil
import pytest

from dllm_backend import RequestError, Settings, StartupError, load
from dllm_backend.engine.admin import Admin
from dllm_client import Client, Unavailable
from load.faulty_plugin import ENDLESS
from support import checkpoints, families
from support.engine import Engine, ask, user
from support.oracle import check_all, decode, random_prompt
from support.server import Server, eventually, is_alive

PROMPTS = [random_prompt(length, length) for length in (1, 4, 5, 38)]


@pytest.fixture(scope="module")
def engine(sdar):
    """SGLang starts only once in a process."""
    with Engine(sdar.folder, worker="sglang", sglang_args={"random_seed": 7}) as engine:
        yield engine


def test_other_options_pass_through(engine):
    assert engine.worker.runner._rank._runner.server_args.random_seed == 7


def test_what_it_cannot_do_is_refused_by_name(engine):
    with pytest.raises(RequestError, match="diffusion_canvas_length is 2: it must be 4"):
        engine.one([5], diffusion_canvas_length=2)
    with pytest.raises(RequestError, match="drafts don't work with the sglang worker"):
        engine.one([5], draft_states=3)
    assert not engine.one([5], draft_states="auto", max_tokens=8).stats.drafts_tried
    (error,) = engine.run([{"embedding_request": {"input": "a"}}])
    assert "embedding_request needs the torch worker" in str(error)
    admin = Admin(engine.scheduler, engine.build)
    for call in (
        {"call": "sleep"},
        {"call": "update_weights_from_disk", "model_path": "a"},
        {"call": "load_lora_adapter", "lora_name": "a", "lora_path": "a"},
    ):
        with pytest.raises(RequestError, match="the sglang worker takes no"):
            admin.call(call)
    assert engine.one([5], max_tokens=8).stats.weight_version == "0"


def test_a_backend_that_stores_after_attending_gets_a_block_a_pass(engine, sdar, monkeypatch):
    runner = engine.worker.runner
    assert runner.blocks_share_a_pass
    together = runner._together

    def later_blocks_first(entries, tokens):
        # So no block sees what another stores in the same pass.
        blocks = list(zip(entries.sequence, entries.starts, tokens.view(-1, 4), strict=True))
        logits = [
            together(type(entries)(entries.slots, row[None], start[None], 4), own).clone()
            for row, start, own in reversed(blocks)
        ]
        return logits[0].new_tensor([row.tolist() for part in reversed(logits) for row in part])

    monkeypatch.setattr(runner, "_together", later_blocks_first)
    monkeypatch.setattr(runner, "blocks_share_a_pass", runner.prove_sharing())
    assert not runner.blocks_share_a_pass
    outputs = engine.tokens([ask(prompt, max_tokens=12) for prompt in PROMPTS])
    check_all([decode(sdar.model, prompt, 12) for prompt in PROMPTS], outputs)


def test_a_pass_with_more_blocks_than_sglang_takes_goes_in_pieces(engine, sdar, monkeypatch):
    runner, sizes = engine.worker.runner, []
    together = runner._together
    monkeypatch.setattr(runner, "_max_entries", 3)
    monkeypatch.setattr(runner, "_together", lambda e, t: (sizes.append(len(t)), together(e, t))[1])
    prompts = [random_prompt(length, 99 + length) for length in (1, 4, 5, 38)]
    outputs = engine.tokens([ask(prompt, max_tokens=12) for prompt in prompts])
    check_all([decode(sdar.model, prompt, 12) for prompt in prompts], outputs)
    assert max(sizes) == 3 * 4


def test_what_it_cannot_load_stops_the_start(tmp_path, sdar, monkeypatch):
    stale = checkpoints.sdar(tmp_path / "c").folder
    shutil.copy(stale / "model.safetensors", stale / "old.safetensors")
    for folder, settings, named in [
        (stale, {}, r"would load old\.safetensors"),
        (families.a2d(tmp_path / "d").folder, {"family": "sdar"}, "architectures"),
        (families.dream(tmp_path / "a").folder, {}, "can't serve Dream models"),
        (checkpoints.sdar(tmp_path / "b", tie_word_embeddings=True).folder, {}, "tied embeddings"),
        (sdar.folder, {"sglang_args": {"page_size": 4}}, "can't set page_size"),
        (sdar.folder, {"sglang_args": {"no_such_option": 4}}, "no_such_option"),
    ]:
        with pytest.raises(StartupError, match=named):
            load(Settings(model=str(folder), worker="sglang", **settings))
    monkeypatch.setattr("dllm_backend.workers.sglang.launch.SGLANG_VERSION", "9.9")
    with pytest.raises(StartupError, match=r"needs SGLang 9.9 \(found: 1.0.1\)"):
        load(Settings(worker="sglang"))


def test_two_ranks_agree_listen_on_loopback_and_fail_together():
    flags = ["--worker=sglang", "--tensor-parallel-size=2", "--plugins=load.faulty_plugin"]
    with Server(*flags) as server, Client(server.grpc) as client:
        assert client.generate(user("spell 123456")).text.endswith(
            "thousand four hundred fifty six"
        )
        processes = server.descendants()
        listening = [
            c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert all(c.laddr.ip.endswith("127.0.0.1") for c in listening)
        stream = client.stream("x", **ENDLESS)
        next(stream)
        (rank,) = [p for p in processes if any("follower" in word for word in p.cmdline())]
        rank.kill()
        with pytest.raises(Unavailable, match="engine_down"):
            list(stream)
        assert server.process.wait(30) == 1
        assert "tensor-parallel" in server.log.splitlines()[-1]
        eventually(lambda: not any(map(is_alive, processes)))


def test_no_rank_outlives_a_killed_server():
    with Server("--worker=sglang", "--tensor-parallel-size=2") as server:
        processes = server.descendants()
        server.process.kill()
        eventually(lambda: not any(map(is_alive, processes)), 60)
