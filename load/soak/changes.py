"""Gives the bundled model new weights and adapters again and again, while callers keep it busy."""

import asyncio
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file

from dllm_backend.settings import BUNDLED_MODEL
from load.checkpoints import write_adapter

ADAPTERS = "a", "b", "c"
EVERY_S = 4


class Changes:
    """The other weights negate all of attention's projections. So they give the same answers,
    unless keys or values outlive their version.
    """

    def __init__(self, folder: Path) -> None:
        self.key, self.updates = secrets.token_hex(16), 0
        weights = load_file(BUNDLED_MODEL / "model.safetensors")
        negated = {k: -v for k, v in weights.items() if re.search("[qkvo]_proj", k)}
        save_file(negated, folder / "model.safetensors")
        self._versions = folder, BUNDLED_MODEL
        self._adapters = {
            name: write_adapter(BUNDLED_MODEL, folder / name, 4 * seed, seed, "mlp")
            for seed, name in enumerate(ADAPTERS, 1)
        }
        named = (f"{name}={path}" for name, path in self._adapters.items())
        self.flags = ["--lora-modules", *named, f"--max-loras={len(ADAPTERS) - 1}"]

    async def make_while(self, goes_on: Callable[[], bool], gateway: str) -> None:
        url, headers = gateway.removesuffix("/v1"), {"Authorization": f"Bearer {self.key}"}
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=120, trust_env=False, verify=False
        ) as web:

            async def call(route: str, **fields: object) -> None:
                (await web.post(route, json=fields)).raise_for_status()
                await asyncio.sleep(EVERY_S / 5)

            while goes_on():
                version, adapter = self._versions[self.updates % 2], self._adapters["a"]
                await call("/update_weights_from_disk", model_path=str(version))
                self.updates += 1
                for name in ("a", "spare"):
                    fields = {"lora_name": name, "lora_path": str(adapter)}
                    await call("/v1/load_lora_adapter", load_inplace=True, **fields)
                await call("/v1/unload_lora_adapter", lora_name="spare")
                await call("/reset_prefix_cache")
