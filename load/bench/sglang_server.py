"""SGLang's own server, with the adjustments that it needs on a CPU."""

import os
import runpy
import tempfile
from typing import Any

from dllm_backend.workers.sglang import cpu, rank
from load.checkpoints import BENCH, ROPE_THETA


def use_our_mask_token() -> None:
    """SGLang fixes the id by architecture, and SDAR's lies beyond the bench vocabulary."""
    from sglang.srt.dllm.config import DllmConfig

    plain = DllmConfig.__init__

    def with_our_mask(self: Any, *arguments: Any, **options: Any) -> None:
        plain(self, *arguments, **options)
        self.mask_id = BENCH.mask

    DllmConfig.__init__ = with_our_mask


# This runs at import, because SGLang's child processes import this module again.
cpu.adapt()
use_our_mask_token()
rank.register_config("sdar", ROPE_THETA)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= rank.LOOPBACK_ONLY
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
        runpy.run_module("sglang.launch_server", run_name="__main__")
