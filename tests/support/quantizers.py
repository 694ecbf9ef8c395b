"""Quantizes small checkpoints with the real tools, each of which also says what its files mean.

    python -m support.quantizers FOLDER TOOL...

It runs with the tools on its path, which the tests' own process never has. FOLDER has the source
checkpoints. Each case gets a folder of the tool's files, and one of the same model widened again.
"""

import copy
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from support import checkpoints
from support.published import edit
from support.weights import tensors_of

ROWS = torch.randint(4, 300, (8, 64), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ROWS.tolist()]
SCALE_PARTS = ("scale", "scale_2", "scale_inv", "scales", "zero_point", "qzeros", "g_idx", "_shape")
# By tool: each case's source checkpoint, and its options.
CASES = {
    "modelopt": {
        **{
            name: ("mixture", name)
            for name in (
                "FP8_DEFAULT",
                "FP8_PER_CHANNEL_PER_TOKEN",
                "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
                "NVFP4_DEFAULT",
                "W4A16_NVFP4",
                "NVFP4_MLP_WEIGHT_ONLY",
                "NVFP4_FP8_MHA",
                "W4A8_NVFP4_FP8",
                "MXFP4_DEFAULT",
                "MXFP4_MLP_WEIGHT_ONLY",
                "W4A8_MXFP4_FP8",
                "MXFP8_DEFAULT",
                "INT8_WEIGHT_ONLY",
                "INT8_SMOOTHQUANT",
                "INT4_BLOCKWISE_WEIGHT_ONLY",
                "INT4_AWQ",
                "W4A8_AWQ_BETA",
                "mixed",
            )
        },
        "gemma": ("gemma", "FP8_DEFAULT"),
    },
    "llmcompressor": {
        **{
            name: ("mixture", name)
            for name in ("FP8_DYNAMIC", "FP8_BLOCK", "W8A16", "W4A16_ASYM", "NVFP4A16")
        },
        **{name: ("dense", name) for name in ("MXFP4A16", "MXFP8A16", "W4A16", "embedding")},
        "gemma": ("gemma", "FP8_DYNAMIC"),
    },
    "transformers": {
        "blocks": ("mixture", {"weight_block_size": (64, 32)}),
        "tensors": ("dense", {"weight_block_size": None}),
        "exponents": ("dense", {"weight_block_size": (64, 32), "scale_fmt": "ue8m0"}),
        "gemma": ("gemma", {"weight_block_size": (8, 8)}),
    },
    "gptqmodel": {
        "int4": ("mixture", {"group_size": 32}),
        "reordered": ("dense", {"group_size": 32, "desc_act": True, "sym": False}),
        "reordered experts": ("mixture", {"group_size": 32, "desc_act": True}),
        "int8": ("dense", {"bits": 8, "group_size": -1, "act_group_aware": False}),
        "v2": ("dense", {"group_size": 32, "sym": False, "format": "gptq_v2"}),
        "mixed": (
            "dense",
            {
                "group_size": 32,
                "dynamic": {"+:.*mlp.*": {"bits": 8, "group_size": 64}, "-:.*k_p": {}},
            },
        ),
        "awq": (
            "mixture",
            {"group_size": 32, "quant_method": "awq", "format": "gemm", "sym": False},
        ),
    },
    "autoawq": {"int4": ("dense", {"w_bit": 4, "q_group_size": 32, "zero_point": True})},
}


def load(folder, **options):
    is_gemma = "DiffusionGemma" in (folder / "config.json").read_text()
    kind = "DiffusionGemmaForBlockDiffusion" if is_gemma else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(folder, **{"dtype": "bfloat16"} | options)


def layers_with(tensors, part):
    return [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]


def modelopt(source, target, name):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
    from modelopt.torch.quantization import qtensor

    if name == "mixed":
        config = copy.deepcopy(quantization.W4A16_NVFP4_CFG)
        fp8 = {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3)}}
        config["quant_cfg"].append(fp8)
    else:
        config = getattr(quantization, f"{name}_CFG", None) or getattr(
            quantization, f"{name}_CONFIG"
        )
    model = load(source)
    canvas = {"decoder_input_ids": ROWS[:, :6]} if source.name == "gemma" else {}
    model = quantization.quantize(model, copy.deepcopy(config), lambda own: own(ROWS, **canvas))

    # Its own simulation of each matrix, at the moment when the export packs that one.
    simulated, pack = {}, unified_export_hf._export_quantized_weight

    def simulate_and_pack(module, dtype, weight_name="weight", *more, **options):
        quantizer = module.weight_quantizer
        quantizer = quantizer[0] if isinstance(quantizer, torch.nn.Sequential) else quantizer
        is_in_blocks_of_floats = "scale_bits" in (quantizer.block_sizes or {})
        own = copy.deepcopy(quantizer)
        # An expert's was shaped for gate and up together.
        if vars(own).pop("_block_reshape_size", None) and own.num_bits == 4:
            own._amax = own._amax.reshape(-1, 1)
        values = None if is_in_blocks_of_floats else own(module.weight.detach().float())
        if values is not None:  # or the two would round ties in different directions
            module.weight.data = values.to(module.weight.dtype)
        pack(module, dtype, weight_name, *more, **options)
        simulated[module.weight.view(torch.uint8).numpy().tobytes()] = values

    with mock.patch.object(unified_export_hf, "_export_quantized_weight", simulate_and_pack):
        export_hf_checkpoint(model, export_dir=target)
    stored, widened = tensors_of(target), {}
    for layer in layers_with(stored, "weight_scale"):
        codes, scale = stored[f"{layer}.weight"], stored[f"{layer}.weight_scale"]
        if (values := simulated[codes.view(torch.uint8).numpy().tobytes()]) is None:
            inputs = codes.shape[1] * (1 + (codes.dtype == torch.uint8))
            options = {"scale": scale, "block_sizes": {-1: inputs // scale.shape[1]}}
            if scale.dtype != torch.uint8:
                kind, options["double_scale"] = "NVFP4", stored[f"{layer}.weight_scale_2"]
            elif codes.dtype == torch.uint8:
                kind, options["scale"] = "MXFP4", scale.view(-1, 1)
            else:
                kind = "MXFP8"
            held = getattr(qtensor, f"{kind}QTensor")((len(codes), inputs), torch.float32, codes)
            values = held.dequantize(**options)
        widened[f"{layer}.weight"] = values * stored.get(f"{layer}.pre_quant_scale", 1)
    return widened


def llmcompressor(source, target, name):
    import datasets
    from compressed_tensors.compressors import ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    options = {"ignore": ["lm_head", r"re:.*(vision|router|mlp\.gate$)"]}
    if name == "embedding":
        weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
        options["config_groups"] = {
            "layers": {"targets": ["Linear"], "weights": weights},
            "table": {"targets": ["Embedding"], "weights": {"num_bits": 8, "strategy": "channel"}},
        }
    else:
        options |= {"targets": "Linear", "scheme": name}
    model, tokenizer = load(source), transformers.AutoTokenizer.from_pretrained(source)
    if name == "W4A16":
        dataset = datasets.Dataset.from_list(SAMPLES)
        oneshot(model=model, processor=tokenizer, recipe=GPTQModifier(**options), dataset=dataset)
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**options))
    model.save_pretrained(target, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    layers = layers_with(tensors_of(target), "weight_scale")
    return {f"{layer}.weight": model.get_submodule(layer).weight for layer in layers}


def with_transformers(source, target, options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # It asks for a GPU, which only its matmuls need.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        config = transformers.FineGrainedFP8Config(**options)
        model = load(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(target)
    stored, widen = tensors_of(target), Fp8Dequantize(model.hf_quantizer)._dequantize_one
    names = [name for name in stored if stored[name].dtype == torch.float8_e4m3fn]
    scales = {
        k: stored.get(f"{k}_scale_inv", stored.get(k.replace(".weight", ".scale"))) for k in names
    }
    return {name: widen(stored[name], scales[name], torch.float32) for name in names}


def gptqmodel(source, target, options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**{"bits": 4, "device": "cpu", "offload_to_disk": False} | options)
    model = GPTQModel.load(str(source), config)
    model.quantize(SAMPLES, batch_size=len(SAMPLES))
    model.save(str(target))
    if options.get("quant_method") == "awq":
        return widened_by_autoawq(target, options["group_size"])
    loaded = GPTQModel.load(str(target), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    layers = layers_with(tensors_of(target), "qweight")
    return {f"{k}.weight": loaded.model.get_submodule(k).dequantize_weight().T for k in layers}


def autoawq(source, target, options):
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, options, calib_data=ROWS.tolist(), max_calib_seq_len=ROWS.shape[1])
    model.save_quantized(str(target))
    return widened_by_autoawq(target, options["q_group_size"])


def widened_by_autoawq(folder, group):
    from awq.utils.packing_utils import dequantize_gemm

    stored, widened = tensors_of(folder), {}
    for layer in layers_with(stored, "qweight"):
        codes, zeros, scales = (stored[f"{layer}.{k}"] for k in ("qweight", "qzeros", "scales"))
        widened[f"{layer}.weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, group).T
    return widened


def write_case(tool, name, folder):
    kind, options = CASES[tool][name]
    narrow, wide = folder / f"{tool} {name}", folder / f"{tool} {name} widened"
    write = with_transformers if tool == "transformers" else globals()[tool]
    widened = write(folder / kind, narrow, options)
    checkpoints.copy_tokenizer(narrow)
    if kind != "gemma":  # the same network, which no tool knows under these names
        own = "SDARMoeForCausalLM" if kind == "mixture" else "SDARForCausalLM"
        edit(narrow / "config.json", architectures=[own], mask_token_id=checkpoints.MASK)
    shutil.copytree(narrow, wide, ignore=shutil.ignore_patterns("*.safetensors*", "*quant*"))
    edit(wide / "config.json", quantization_config=None)
    parts = re.compile(rf"({'|'.join(SCALE_PARTS)}|_packed|qweight)$")
    plain = {k: v for k, v in tensors_of(narrow).items() if "router" in k or not parts.search(k)}
    tensors = {k: v.detach().float().contiguous().clone() for k, v in (plain | widened).items()}
    save_file(tensors, wide / "model.safetensors")


if __name__ == "__main__":
    for tool in sys.argv[2:]:
        for name in CASES[tool]:
            write_case(tool, name, Path(sys.argv[1]))
