"""Everything that knows Triton's Python API. It imports only inside tritonserver.

Exported repositories hold copies of model.py, so what those call here must keep working.
"""

from dllm_backend.bridge.bridge import Bridge
from dllm_backend.bridge.forwarder import Forwarder

__all__ = ["Bridge", "Forwarder"]
