"""Makes one matrix of a layer's tensors, by the first scheme that accounts for all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.input_map import InputMap
from dllm_backend.kernels.linear.quantized import QuantizedWeight
from dllm_backend.models.quantized.packings import (
    SCALE_NAMES,
    SCALE_TYPES,
    UNPACK,
    Parts,
    block_of,
)
from dllm_backend.models.quantized.schemes import Scheme
from dllm_backend.models.quantized.unread import UnreadMatrix, UnreadStack

# The ends of the names of a layer's tensors.
PACKED = ("weight_packed", "qweight")  # in place of `weight`
CODES = ("weight", *PACKED)
PARTS = [*CODES, "weight_shape", *SCALE_NAMES]
PARTS += ["weight_scale_2", "weight_global_scale", "weight_zero_point", "qzeros"]
PARTS += ["weight_g_idx", "g_idx", "pre_quant_scale"]
# Those for quantized activations or a quantized KV cache, which we don't use.
UNUSED = re.compile(
    r"\.(input_(global_scale|zero_point)|(input|output|q|k|v|kv|prob)_scale|[kv]_bias)$"
    r"|activation_scale$"
)


def read_quantized(
    layer: str, tensors: Mapping[str, Tensor], schemes: Sequence[Scheme], inputs: int | None
) -> UnreadMatrix:
    """Without `inputs`, the codes say how many there are."""
    errors = []
    for scheme in schemes:
        try:
            return _read(Parts(layer, tensors), scheme, inputs)
        except StartupError as error:
            errors.append(error)
    raise errors[0]


def read_stacked(
    name: str, codes: Tensor, scales: Tensor, schemes: Sequence[Scheme], inputs: int | None
) -> UnreadStack:
    """A layer's experts in one tensor, with their scales in another."""
    if codes.ndim != 3 or scales.shape[:1] != codes.shape[:1]:
        raise StartupError(f"the tensors {name} and {name}_scale_inv must have a part per expert")
    experts = ({"weight": own, "weight_scale": scales[i]} for i, own in enumerate(codes))
    return UnreadStack([read_quantized(name, own, schemes, inputs) for own in experts])


def _read(parts: Parts, scheme: Scheme, inputs: int | None) -> UnreadMatrix:
    scale_name = parts.first_of(*SCALE_NAMES)
    inputs, codes, scales, zeros = UNPACK[scheme.packing](parts, scheme, inputs)
    _require_finite(parts, scale_name, scales)
    outputs = codes.outputs
    rows, columns = block_of(scheme, outputs, inputs)

    def by_row(by_block: Tensor) -> Tensor:
        return by_block.repeat_interleave(rows, 0)[:outputs].contiguous()

    row_scales = torch.ones(outputs)
    if scheme.global_scale:
        overall = parts.take(scheme.global_scale, SCALE_TYPES, (1,)).float()
        row_scales = row_scales / overall if scheme.global_scale_divides else row_scales * overall
        _require_finite(parts, scheme.global_scale, row_scales)
    weight = QuantizedWeight(
        code=scheme.code,
        inputs=inputs,
        group=columns,
        codes=codes.outline(scheme.code.bits),
        scales=by_row(_as_held(scales)),
        row_scales=row_scales,
        zeros=None if zeros is None else by_row(zeros),
    )
    order, input_scales = _order_by_group(parts, scheme, weight), None
    if "pre_quant_scale" in parts.left:
        input_scales = parts.take("pre_quant_scale", SCALE_TYPES, (inputs,)).float()
        _require_finite(parts, "pre_quant_scale", input_scales)
    for part in parts.left:
        raise parts.refusal(part, "has no place in the quantization config's format")
    if order is not None:
        width = -(-inputs * scheme.code.bits // 8)  # reordered codes have no padding
        weight = replace(weight, codes=weight.codes[:, :width])
    is_mapped = order is not None or input_scales is not None
    return UnreadMatrix(weight, codes, InputMap(input_scales, order) if is_mapped else None)


def _require_finite(parts: Parts, part: str, scales: Tensor) -> None:
    if not scales.float().isfinite().all():
        raise parts.refusal(part, "is damaged: it gives scales that are not finite")


def _as_held(scales: Tensor) -> Tensor:
    """FP8's bytes, or bfloat16 if that holds them exactly, or else float32."""
    if scales.dtype == torch.float8_e4m3fn:
        return scales.view(torch.uint8)
    scales = scales.float()
    return scales.bfloat16() if torch.equal(scales.bfloat16().float(), scales) else scales


def _order_by_group(parts: Parts, scheme: Scheme, weight: QuantizedWeight) -> Tensor | None:
    """GPTQ may scatter a group's columns. This order brings them together, if they are not."""
    name = "g_idx" if scheme.packing.startswith("gptq") else "weight_g_idx"
    if name not in parts.left and not scheme.is_reordered:
        return None
    groups = parts.take(name, [torch.int32, torch.int64], (weight.inputs,)).long()
    if not scheme.is_reordered and (groups == -1).all():  # it was never filled
        return None
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, torch.arange(weight.inputs) // weight.group):
        raise parts.refusal(name, f"does not make groups of {weight.group} columns")
    return None if torch.equal(groups, in_order) else order
