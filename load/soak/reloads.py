"""Has Triton reload the model again and again, while callers keep it busy."""

import asyncio
import re
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from load.server import Server

LOADS = re.compile(r'^dllm_kv_tokens_total{load="(\d+)"', re.M)
OLD_ONE_LEAVES_S = 120


@dataclass
class Reloads:
    server: Server
    repository: Path
    seen: set[str] = field(default_factory=set)  # the label of each load
    had_no_metrics: bool = False

    async def run(self, count: int) -> None:
        async with httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as web:
            for _ in range(count):
                (self.repository / "dllm/1/model.json").touch()
                url = f"{self.server.http}/v2/repository/models/dllm/load"
                loading = asyncio.create_task(web.post(url))
                while not loading.done():
                    await self._look(web)
                loading.result().raise_for_status()
                async with asyncio.timeout(OLD_ONE_LEAVES_S):
                    while await self._look(web) > 1:
                        pass

    async def _look(self, web: httpx.AsyncClient) -> int:
        """How many loads have metrics."""
        await asyncio.sleep(0.1)
        loads = LOADS.findall((await web.get(self.server.metrics)).text)
        self.seen.update(loads)
        self.had_no_metrics |= not loads
        return len(loads)
