"""llama.cpp as a peer. It can't decode blocks, so it is given the same rows, as bare passes."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

MAX_ROWS = 512


def write_gguf(model: Path, file: Path) -> Path:
    """Writes bfloat16. Llama is written as Qwen2, which keeps transformers' order of rows."""
    import gguf

    config = json.loads((model / "config.json").read_bytes())
    tensors = load_file(model / "model.safetensors")
    is_qwen3 = any("q_norm" in name for name in tensors)
    architecture = gguf.MODEL_ARCH.QWEN3 if is_qwen3 else gguf.MODEL_ARCH.QWEN2
    layers, experts = config["num_hidden_layers"], config.get("num_experts")
    architecture = gguf.MODEL_ARCH.QWEN3MOE if experts else architecture
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        for name in [name for name in tensors if ".experts.0." in name]:
            each = [
                tensors.pop(name.replace(".experts.0.", f".experts.{n}.")) for n in range(experts)
            ]
            tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(each)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in tensors.items():
        own = names.get_name(name, [".weight"])
        assert own
        if tensor.ndim == 1 or "ffn_gate_inp" in own:  # as its own converter keeps them
            writer.add_tensor(own, tensor.float().numpy())
        else:
            stored = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(own, stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


class LlamaCpp:
    def __init__(self, gguf_file: Path, format_name: str) -> None:
        import llama_cpp

        self._api: Any = llama_cpp
        api = self._api
        file = gguf_file
        api.llama_backend_init()
        self._silence = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._silence, None)
        if format_name != "BF16":
            options = api.llama_model_quantize_default_params()
            file = file.with_stem(format_name)
            options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{format_name}")
            assert not api.llama_model_quantize(bytes(gguf_file), bytes(file), options)
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = 2 * MAX_ROWS, MAX_ROWS, MAX_ROWS
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = api.llama_init_from_model(model, options)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(MAX_ROWS, 0, 1)

    def pass_s(self, rows: int, scored: int, passes: int) -> float:
        """The mean of a few consecutive passes, each with logits for its last `scored` rows."""
        self._forget()
        started = time.perf_counter()
        for number in range(passes):
            self._decode(list(range(5, 5 + rows)), number * rows, scored)
        return (time.perf_counter() - started) / passes

    def scored_pass_s(self, tokens: list[int]) -> float:
        self._forget()
        started = time.perf_counter()
        self._decode(tokens, 0, len(tokens))
        return time.perf_counter() - started

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        self._forget()
        self._decode(tokens, 0, len(tokens))
        values = self._api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(values, (len(tokens), self._vocab_size)).copy()

    def _forget(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def _decode(self, tokens: list[int], start: int, scored: int) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row] = token
            batch.pos[row] = start + row
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = 0
            batch.logits[row] = row >= len(tokens) - scored
        assert not self._api.llama_decode(self._context, batch)
