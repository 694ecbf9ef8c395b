"""A rank above 0 that takes the CUDA path, as a test's own process does."""

import sys

from dllm_backend.workers.ranks.follower import follow
from load.standin import cuda_path

if __name__ == "__main__":
    with cuda_path():
        follow(int(sys.argv[1]))
