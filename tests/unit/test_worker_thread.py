import pytest
import torch

from dllm_backend.images.threads import borrowing_a_core
from dllm_backend.workers.thread import WorkerThread


@pytest.mark.parametrize(("cores", "kept"), [(4, 3), (2, 1), (1, 1)])
def test_the_worker_lends_a_core_to_an_image_and_takes_it_back(cores, kept):
    thread, before = WorkerThread(), torch.get_num_threads()
    try:
        thread.submit(torch.set_num_threads, cores).result()
        with borrowing_a_core():
            assert thread.submit(torch.get_num_threads).result() == kept
        assert thread.submit(torch.get_num_threads).result() == cores
    finally:
        torch.set_num_threads(before)
