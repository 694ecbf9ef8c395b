"""Times a first and a second question about an image, and a text stream beside the first."""

import io
import itertools
import random
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

from PIL import Image

from dllm_client import Client
from load.bench.report import spread
from load.server import serve

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STRIP = 800, 200  # five tiles


def measure(repeats: int) -> dict[str, str]:
    runs = defaultdict(list)
    with serve("--model", SMOLVLM) as server, Client(server.grpc) as client:
        for round_index in range(repeats):
            image, other = _random_image(2 * round_index), _random_image(2 * round_index + 1)
            first = _first_token_s(client, image, "What is this?")
            second = _first_token_s(client, image, "Which colors does it have?")
            with ThreadPoolExecutor(1) as thread:
                usual = _gaps(client, thread.submit(time.sleep, 2))
                beside = _gaps(client, thread.submit(_first_token_s, client, other, "And this?"))
            figures = {"first_s": first, "second_s": second, "ratio": first / second}
            figures |= {"usual_gap_s": sum(usual) / len(usual), "max_gap_s": max(beside)}
            figures["mean_gap_s"] = sum(beside) / len(beside)
            for name, value in figures.items():
                runs[name].append(value)
    return {name: spread(values) for name, values in runs.items()}


def _random_image(seed: int) -> bytes:
    pixels = random.Random(seed).randbytes(3 * STRIP[0] * STRIP[1])
    Image.frombytes("RGB", STRIP, pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _first_token_s(client: Client, image: bytes, question: str) -> float:
    started = time.perf_counter()
    client.generate([{"role": "user", "content": question}], images=[image], max_tokens=1)
    return time.perf_counter() - started


def _gaps(client: Client, until: Future[float] | Future[None]) -> list[float]:
    times = []
    for _ in client.stream("One, two,", max_tokens=4000, ignore_eos=True):
        times.append(time.perf_counter())
        if until.done():
            break
    until.result()
    return [later - earlier for earlier, later in itertools.pairwise(times)]
