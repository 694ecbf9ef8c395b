"""The guessing rule. A wrong guess wastes its rows and changes nothing, so any rule is exact."""

from collections.abc import Callable
from dataclasses import replace

from dllm_backend.algorithms.base import Canvases

# The guesses, best first. (n, 0) is the canvas after n more steps on the logits that we have now.
# (n, k) is the same, but its last step settles what was due k steps later. The step after that can
# lead back to (n + 1, 0), so one swap in the order of settling need not end the run.
TREE = [
    (1, 0), (2, 0), (3, 0), (1, 1), (2, 1), (4, 0), (3, 1), (1, 2),
    (5, 0), (4, 1), (2, 2), (3, 2), (6, 0), (5, 1), (1, 3), (4, 2),
]  # fmt: skip


def guess(canvases: Canvases, step: Callable[[Canvases], Canvases], count: int) -> list[Canvases]:
    chain, guesses = [canvases], []
    for depth, delay in TREE[:count]:
        while len(chain) <= depth + delay:
            chain.append(step(chain[-1]))
        guessed = chain[depth]
        if delay:
            base, before, after = chain[depth - 1], *chain[depth + delay - 1 : depth + delay + 1]
            swapped = base.write(before.open & ~after.open, after.tokens)
            guessed = replace(guessed, tokens=swapped.tokens, open=swapped.open)
        guesses.append(guessed)
    return guesses
