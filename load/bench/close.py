"""The comparisons that a machine's drift could decide. They get more rounds, in shuffled order."""

import contextlib
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from load.bench import local
from load.bench.isolated import Isolated
from load.bench.servers import Ours
from load.bench.speed import DIRECT, INT8, LIMIT, OURS
from load.bench.workload import EIGHT, LONG_CONTEXT, MANY, ONE, System, figures
from load.checkpoints import BENCH, BLOCK, write

ROUNDS_PER_REPEAT = 5
PLAN = {
    LONG_CONTEXT: [OURS],
    ONE: [OURS, DIRECT, LIMIT],
    EIGHT: [OURS, DIRECT, LIMIT, INT8],
    MANY: [OURS, LIMIT],
}


def measure(repeats: int) -> dict[str, Any]:
    runs: dict[str, dict[str, list[dict[str, float]]]] = {w.name: defaultdict(list) for w in PLAN}
    with contextlib.ExitStack() as stack:
        model = write(BENCH, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        systems: dict[str, System] = {
            OURS: Ours(stack, model),
            INT8: Ours(stack, model, "--quantization=int8"),
            DIRECT: Isolated(stack, local.Direct, model),
            LIMIT: Isolated(stack, local.Limit),
        }
        for system in systems.values():
            system.run(ONE.prompts(-1), 2 * BLOCK)
        for round_index in range(ROUNDS_PER_REPEAT * repeats):
            for workload, names in PLAN.items():
                for name in random.sample(names, len(names)):
                    answers = systems[name].run(workload.prompts(round_index), workload.answer)
                    runs[workload.name][name].append(figures(answers))
    return {"runs": runs}
