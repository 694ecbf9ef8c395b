"""What `top_p` adds to a step on the CPU, at its worst: a large vocabulary and flat logits."""

import tempfile
from dataclasses import replace
from pathlib import Path

from load.bench.local import Direct
from load.bench.report import spread
from load.bench.workload import EIGHT, ONE, figures
from load.checkpoints import BENCH, SDAR_1_7B, write

# With fewer layers to hide behind, the second shows the sampler itself.
SHAPES = {
    "30 layers": replace(BENCH, vocab=SDAR_1_7B.vocab),
    "2 layers": replace(BENCH, vocab=SDAR_1_7B.vocab, layers=2),
}


def measure(repeats: int) -> dict[str, str]:
    """A sampled step's time over a greedy one's. Both settle one token per pass."""
    result = {}
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            system = Direct(write(shape, Path(folder)))
        system.run(ONE.prompts(-1), 8)
        for workload in (ONE, EIGHT):
            ratios = []
            for round_index in range(repeats):
                greedy = system.run(workload.prompts(2 * round_index), 32)
                sampled = system.run(
                    workload.prompts(2 * round_index + 1), 32, temperature=1, top_p=0.999
                )
                ratios.append(
                    figures(sampled)["between_blocks_s"] / figures(greedy)["between_blocks_s"]
                )
            result[f"{name}, {workload.name}"] = spread(ratios)
    return result
