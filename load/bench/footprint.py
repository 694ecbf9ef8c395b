"""What a server costs beside its work: memory, the time to start, and CPU when idle."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from dllm_client import Client
from load.bench.workload import MANY
from load.checkpoints import BENCH, write
from load.server import family, resident_bytes, serve

KV_BYTES_PER_TOKEN = 2 * 4 * BENCH.layers * BENCH.kv_heads * BENCH.head_dim


def measure() -> dict[str, float]:
    return _peak_memory() | _start_and_idle()


def _peak_memory() -> dict[str, float]:
    """Samples all the server's processes while the benchmark's model answers 32 requests."""
    resident, kv_tokens = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--model", write(BENCH, Path(folder))) as server,
        Client(server.grpc) as client,
        ThreadPoolExecutor(MANY.requests) as pool,
    ):
        calls = [
            pool.submit(client.generate, prompt, max_tokens=MANY.answer, ignore_eos=True)
            for prompt in MANY.prompts(0)
        ]
        while wait(calls, timeout=0.2).not_done:
            resident.append(resident_bytes(server.process))
            kv_tokens.append(server.metric("kv_tokens_(?:in_use|cached)"))
        for call in calls:
            call.result()
    peak = max(resident)
    weights = _held_weight_bytes()
    kv = max(kv_tokens) * KV_BYTES_PER_TOKEN
    parts = {"resident": peak, "weights": weights, "kv": kv, "rest": peak - weights - kv}
    return {f"{name}_mb": size / 1e6 for name, size in parts.items()}


def _held_weight_bytes() -> int:
    matmul_weights = sum(outputs * inputs for outputs, inputs in BENCH.products())
    return 2 * (matmul_weights + BENCH.vocab * BENCH.hidden)


def _start_and_idle() -> dict[str, float]:
    """Measures the bundled model's time to start, and its CPU use when idle."""
    with serve() as server:

        def cpu_s() -> float:
            return sum(sum(member.cpu_times()[:2]) for member in family(server.process))

        time.sleep(2)
        before = cpu_s()
        time.sleep(10)
        return {"start_s": server.start_s, "idle_percent": (cpu_s() - before) * 10}
