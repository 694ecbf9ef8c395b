"""A rank above 0. It makes the calls that rank 0 sends it."""

import sys

import torch

from dllm_backend.kernels.collectives import Ranks
from dllm_backend.workers.ranks.followers import messages
from dllm_backend.workers.ranks.leader import OnDevice
from dllm_backend.workers.ranks.shard import Shard


@torch.inference_mode()
def follow(rank: int) -> None:
    received = messages()
    launch = next(received)
    shard = Shard(launch, ranks := Ranks(rank, launch.settings.tensor_parallel_size))

    def receive(own: object) -> object:
        if isinstance(own, OnDevice):
            return ranks.broadcast_(torch.empty(own.shape, dtype=own.dtype, device=shard.device))
        return own

    for method, arguments in received:
        getattr(shard, method)(*map(receive, arguments))


if __name__ == "__main__":
    follow(int(sys.argv[1]))
