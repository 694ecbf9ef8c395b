"""The adapters that requests may name."""

from collections.abc import Mapping
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.models.peft import Adapter
from dllm_backend.validation import brief
from dllm_client.protocol.errors import MODEL_CHANGED
from dllm_client.protocol.requests import EXPECTED_ADAPTER


class AdapterRegistry:
    """Safe on any thread: `named` is replaced, and never changed."""

    def __init__(self, named: dict[str, Adapter], own: Adapter | None = None) -> None:
        """`own` is the adapter that is served as the model."""
        self.named, self.own = named, own

    def choose(self, name: str | None) -> Adapter | None:
        named = self.named
        if name is None:
            return self.own
        if name not in named:
            loaded = brief(sorted(named)) if named else "no adapter by any name"
            raise InvalidRequest(f"lora_name is {brief(name)}: this server has {loaded}")
        return named[name]

    def fingerprints(self) -> dict[str, str]:
        """Result files store them, so what goes into an adapter's key must stay as it is."""
        return {name: adapter.key.hex()[:16] for name, adapter in self.named.items()}

    def check(self, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
        """Refuses a request that is meant for another adapter. Returns its other parameters."""
        if EXPECTED_ADAPTER not in parameters:
            return parameters
        expected, name = (others := dict(parameters)).pop(EXPECTED_ADAPTER), others.get("lora_name")
        if expected != self.fingerprints().get(str(name)):
            raise InvalidRequest(f"{MODEL_CHANGED}: the adapter {brief(name)} is not as it was")
        return others
