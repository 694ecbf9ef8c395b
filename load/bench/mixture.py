"""A mixture at LLaDA2.0-mini's sizes: its passes against llama.cpp's, and its loading."""

import contextlib
import itertools
import math
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from dllm_backend.kernels.cpu.calls import PackedExperts
from dllm_client import Client
from load.bench import release
from load.bench.isolated import Isolated
from load.bench.limits import Limits
from load.bench.llama import LlamaCpp, write_gguf
from load.bench.local import Direct
from load.bench.quantized import PAIRINGS, Pairing
from load.bench.report import spread
from load.bench.workload import Workload
from load.checkpoints import MIXTURE, write
from load.environment import ROOT, make_environment
from load.server import serve

FORMATS = "default", "int8", "int4"
ROWS = 32, 256
ROUNDS_PER_REPEAT = 5
LOAD = """
import sys, time
from dllm_backend import Settings, load
load(Settings())  # which imports all that loading needs
started = time.perf_counter()
load(Settings(model=sys.argv[1], quantization=sys.argv[2]))
print(time.perf_counter() - started)
"""


def speed(repeats: int) -> dict[str, Any]:
    """Times a whole request of one pass to our server, and a bare pass of llama.cpp.

    Both get the same random tokens, which spread evenly over the experts, and score every one.
    """
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        model = write(MIXTURE, Path(folder, "model"))
        with contextlib.ExitStack() as stack:  # its own process, which gives the memory back
            Isolated(stack, write_gguf, model, gguf_file := Path(folder, "BF16.gguf"))
        for label in FORMATS:
            pairing = PAIRINGS[label]
            with contextlib.ExitStack() as stack:
                peer = Isolated(stack, LlamaCpp, gguf_file, pairing.peer_format)
                server = stack.enter_context(
                    serve("--model", model, "--quantization", pairing.quantization)
                )
                client = stack.enter_context(Client(server.grpc))
                for turn, rows in itertools.product(range(1 + repeats * ROUNDS_PER_REPEAT), ROWS):
                    (tokens,) = Workload(label, 1, rows, 0).prompts(turn * rows, MIXTURE.vocab)
                    our_s, peer_s = _our_pass_s(client, tokens), peer.call("scored_pass_s", tokens)
                    if not turn:
                        continue  # the first faults its memory in
                    own = figures[f"{label} against {pairing.peer_format}, {rows} rows"]
                    own["ours_s"].append(our_s)
                    own["peer_s"].append(peer_s)
                    own["ratio"].append(peer_s / our_s)
            with contextlib.ExitStack() as stack:
                shares = Isolated(stack, Bandwidth, model, pairing).call("shares", repeats)
                figures[f"{label} against {pairing.peer_format}, {ROWS[0]} rows"] |= shares
    return {case: {name: spread(x) for name, x in own.items()} for case, own in figures.items()}


def _one_pass(tokens: list[int]) -> dict[str, Any]:
    """The first token is the prompt, and the others are a canvas that is read in one pass."""
    options = {"diffusion_read_only": True, "diffusion_max_steps": 1, "logprobs": 0}
    return options | {"diffusion_seed_canvas": tokens[1:]}


def _our_pass_s(client: Client, tokens: list[int]) -> float:
    started = time.perf_counter()
    result = client.generate(tokens[:1], **_one_pass(tokens))
    assert result.stats and result.stats.passes == 1
    return time.perf_counter() - started


class Bandwidth:
    """How near a pass of 32 rows, and its experts alone, come to the speed of the memory."""

    def __init__(self, model: Path, pairing: Pairing) -> None:
        self._system = Direct(model, quantization=pairing.quantization)
        self._pairing, self._limits = pairing, Limits()

    def shares(self, repeats: int) -> dict[str, list[float]]:
        qkv, out, gate_up, down, *_, head = map(math.prod, MIXTURE.products())
        _, _, _, layer_bytes, head_bytes = self._pairing
        dense_bytes = MIXTURE.layers * (qkv + out) * layer_bytes + head * head_bytes
        figures = defaultdict(list)
        for turn in range(repeats * ROUNDS_PER_REPEAT):
            pass_s, experts_s, busy = self._time(turn)
            read, peak = busy * (gate_up + down) * layer_bytes, self._limits.bytes_per_s()
            figures["busy_experts"].append(busy / MIXTURE.layers)
            figures["experts_of_bandwidth"].append(read / experts_s / peak)
            figures["pass_of_bandwidth"].append((read + dense_bytes) / pass_s / peak)
        return figures

    def _time(self, turn: int) -> tuple[float, float, int]:
        """A pass's seconds, those of its experts, and how many experts had a row."""
        run, seconds, choices = PackedExperts.__call__, [], []

        def timed(experts: PackedExperts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            started = time.perf_counter()
            out = run(experts, x, chosen, shares)
            seconds.append(time.perf_counter() - started)
            choices.append(chosen)
            return out

        (tokens,) = Workload("bandwidth", 1, ROWS[0], 0).prompts(turn, MIXTURE.vocab)
        with mock.patch.object(PackedExperts, "__call__", timed):
            (answer,) = self._system.run([tokens[:1]], len(tokens) - 1, **_one_pass(tokens))
        busy = sum(len(set(own.flatten().tolist())) for own in choices)
        return answer.times[-1], sum(seconds), busy


def loading(repeats: int, revision: str) -> dict[str, dict[str, str]]:
    """The time of `load`, beside that revision's. A first round, not counted, fills the caches.

    The two take turns to go first, since memory that was freed just before is quicker to get.
    """
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write(MIXTURE, folder / "model")
        roots = {"ours": ROOT, "theirs": release.check_out(revision, folder / "release")}
        pythons = {side: make_environment(folder / side, root) for side, root in roots.items()}
        for turn, quantization in itertools.product(range(1 + repeats), ("none", "int4")):
            own = {
                side: float(
                    subprocess.check_output([python, "-c", LOAD, model, quantization], cwd=folder)
                )
                for side, python in sorted(pythons.items(), reverse=turn % 2 == 1)
            }
            print(quantization, own, file=sys.stderr)
            if turn:
                own["ratio"] = own["ours"] / own["theirs"]
                for figure, value in own.items():
                    seconds[quantization][figure].append(value)
    return {case: {name: spread(x) for name, x in own.items()} for case, own in seconds.items()}
