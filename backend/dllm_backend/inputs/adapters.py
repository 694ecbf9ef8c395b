"""The adapters that requests may name."""

from dllm_backend.errors import InvalidRequest
from dllm_backend.models.peft import Adapter
from dllm_backend.validation import brief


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
