"""A rank above 0. It runs whatever pass rank 0 sends it."""

import sys

from dllm_backend.workers.ranks.followers import messages
from dllm_backend.workers.sglang.rank import Rank

if __name__ == "__main__":
    received = messages()
    rank = Rank(next(received), int(sys.argv[1]))
    for entries in received:
        rank.forward(entries, None)
