"""Runs a vision tower one matmul at a time, so that steps can run in between."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from dllm_backend.errors import Cancelled, StartupError
from dllm_backend.kernels.linear.quantized import dequantize
from dllm_backend.kernels.target import Precision
from dllm_backend.models.family import ImageProcessor, Piece
from dllm_backend.models.stored import MISMATCH
from dllm_backend.models.weights import Weights


class Tower:
    def __init__(self, module: nn.Module, precision: Precision) -> None:
        self._module, self._precision = module, precision

    @classmethod
    def load(cls, processor: ImageProcessor, weights: Weights) -> "Tower | None":
        """None for a checkpoint that was saved without it."""
        from transformers.initialization import no_init_weights

        stored, precision = weights.stored, weights.precision
        with no_init_weights():
            module = processor.build_tower()
        empty, loaded = module.state_dict(), {}
        if not any(stored.holds_matrix(processor.prefix + name) for name in empty):
            return None
        for name, own in empty.items():
            columns = own.shape[-1] if own.ndim else None
            tensor = dequantize(stored.take_matrix(processor.prefix + name, columns))
            if tensor.shape != own.shape:
                raise StartupError(
                    f"tensor {processor.prefix}{name} has shape {list(tensor.shape)}, not the "
                    f"config's {list(own.shape)}; {MISMATCH}, or set max_images to 0"
                )
            loaded[name] = tensor.to(precision.dtype) if tensor.is_floating_point() else tensor
        module.load_state_dict(loaded, assign=True)
        if (precision.device.type, precision.dtype) == ("cpu", torch.float32):
            _multiply_with_onednn(module)
        weights.adopt(module.to(precision.device).eval(), processor.prefix)
        return cls(module, precision)

    @torch.inference_mode()
    def run(self, piece: Piece, pause: Callable[[], None], gives_up: Callable[[], bool]) -> Tensor:
        """float32 [rows, hidden], on the host."""

        def between(*_: object) -> None:
            if gives_up():
                raise Cancelled
            pause()

        between()  # the weights may have left the device since it was given up
        device, dtype = self._precision.device, self._precision.dtype
        tensors = {name: torch.tensor(array, device=device) for name, array in piece.items()}
        tensors = {k: v.to(dtype) if v.is_floating_point() else v for k, v in tensors.items()}
        matmuls = [part for part in self._module.modules() if isinstance(part, nn.Linear)]
        hooks = [matmul.register_forward_pre_hook(between) for matmul in matmuls]
        try:
            rows: Tensor = self._module(**tensors)
            return rows.float().cpu()
        finally:
            for hook in hooks:
                hook.remove()


def _multiply_with_onednn(module: nn.Module) -> None:
    """torch's usual float32 matmul is MKL's, which has a third of the speed on a Zen 5.

    Our own kernels would need a packed copy of the weights, since a tower may read them itself.
    """
    for layer in module.modules():
        if type(layer) is nn.Linear and torch.backends.mkldnn.is_available():
            forward = partial(_onednn_linear, weight=layer.weight, bias=layer.bias)
            layer.forward = forward  # type: ignore[method-assign]


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out
