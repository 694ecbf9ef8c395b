"""Each family's published format, filled from the transformers model that has the same maths."""

import json
import re

import torch
import transformers

from support.checkpoints import END, MASK, SHAPE, VOCAB, Random, build, copy_tokenizer, randomize

DELETE, SPLIT = 2, 3
STATE_END = 2


def own(architecture, model_type, **more):
    return {"architectures": [architecture], "model_type": model_type, "mask_token_id": MASK} | more


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def one_matrix_an_expert(tensors):
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        parts = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{stem}down_proj")
        for part, stack in zip(("gate", "up", "down"), parts, strict=True):
            tensors |= {f"{stem}{i}.{part}_proj.weight": matrix for i, matrix in enumerate(stack)}
    return tensors


def sdar_moe(folder, width=24):
    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": width}
    config = own("SDARMoeForCausalLM", "sdar_moe", hidden_act="silu", attention_bias=False)
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    return build(
        folder, "Qwen3Moe", config, rename=one_matrix_an_expert, norm_topk_prob=True, **experts
    )


def llada2(folder, **more):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:
            parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
        return renamed(
            one_matrix_an_expert(tensors),
            ("embed_tokens", "word_embeddings"),
            ("self_attn", "attention"),
            ("o_proj", "dense"),
            ("q_norm", "query_layernorm"),
            ("k_norm", "key_layernorm"),
            ("e_score_correction_bias", "expert_bias"),
        )

    shape = {
        "num_hidden_layers": 3,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.5,
        "partial_rotary_factor": 0.5,
        "norm_topk_prob": True,
        "use_qk_norm": True,
    }
    config = own("LLaDA2MoeModelLM", "llada2_moe", num_experts=16, num_shared_experts=1) | {
        "block_size": 8,
        "hidden_act": "silu",
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "router_dtype": "fp32",
        "use_bias": False,
        "use_qkv_bias": False,
        "sliding_window": 4,
        "pad_token_id": END,
    }
    checkpoint = build(folder, "Glm4Moe", config | more, rename=rename, shards=3, **shape)
    config = json.loads((folder / "config.json").read_text())
    del config["use_qk_norm"], config["n_routed_experts"]  # LLaDA2.0 has neither
    (folder / "config.json").write_text(json.dumps(config))
    return checkpoint


def llada22(folder):
    checkpoint = llada2(folder, expert_capacity=5, delete_token_id=DELETE, split_token_id=SPLIT)

    def routed_by_block(mlp):
        def forward(batch):
            outputs = []
            for x in batch[0].split(8):
                scores = (x @ mlp.gate.weight.T).sigmoid()
                biased = scores + mlp.gate.e_score_correction_bias
                allowed = biased.amax(0).topk(5).indices
                chosen = allowed[biased[:, allowed].topk(3).indices]
                shares = 2.5 * scores.gather(1, chosen) / scores.gather(1, chosen).sum(1, True)
                outputs.append(mlp.experts(x, chosen, shares) + mlp.shared_experts(x))
            return torch.cat(outputs)[None]

        return forward

    for layer in checkpoint.model.model.layers[1:]:
        layer.mlp.forward = routed_by_block(layer.mlp)
    return checkpoint


def a2d(folder):
    config = own("A2DQwen3LMHeadModel", "a2d-qwen3", block_size=8)
    return build(folder, "Qwen3", config, tie_word_embeddings=True)


def fast_dllm(folder):
    config = own("Fast_dLLM_QwenForCausalLM", "Fast_dLLM_Qwen", bd_size=16)
    return build(folder, "Qwen2", config, tie_word_embeddings=True)


def nemotron(folder):
    rope = {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    return build(
        folder,
        "Ministral3",
        own("NemotronLabsDiffusionModel", "nemotron_labs_diffusion", block_size=8),
        rename=lambda t: renamed(t, (r"^model\.", "encoder."), ("lm_head", "diffusion_head")),
        rope_parameters=rope,
        max_position_embeddings=256,
    )


def nemotron_decision(folder, **more):
    checkpoint = nemotron(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= own("NemotronForDecision", "ministral3", state_end_token_id=STATE_END)
    config |= {"is_causal": False, "sliding_window": None, "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config | more))
    rules = {
        "labels": {"choice": [*"ABCDEFGH"], "score": [*"01234"], "noul": ["N", "Y"]},
        "temperature": {"choice": 1.7, "noul": 0.6},
        "max_questions": 16,
        "max_input_tokens": 500,
        "max_candidates_per_read": 6,
    }
    (folder / "decision.json").write_text(json.dumps(rules))
    template = "<|user|>{{ decision_content }}<|assistant|><|mask|>"
    (folder / "decision_template.jinja").write_text(template)
    return checkpoint


def dream(folder):
    return build(folder, "Qwen2", own("DreamModel", "Dream"))


def llada(folder):
    def rename(tensors):
        return renamed(
            tensors,
            ("model.embed_tokens", "wte"),
            ("model.norm", "ln_f"),
            ("lm_head|mlp.down_proj", "ff_out"),
            ("model.layers", "blocks"),
            ("input_layernorm", "attn_norm"),
            ("post_attention_layernorm", "ff_norm"),
            ("o_proj", "attn_out"),
            ("gate_proj", "ff_proj"),
            (r"self_attn\.|mlp\.", ""),
            ("^", "model.transformer."),
        )

    checkpoint = build(folder, "Llama", {}, rename=rename)
    sizes = {"d_model": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "mlp_hidden_size": 96}
    config = own("LLaDAModelLM", "llada", **sizes, vocab_size=VOCAB, embedding_size=VOCAB) | {
        "max_sequence_length": 512,
        "rope_theta": SHAPE["rope_theta"],
        "rms_norm_eps": 1e-6,
        "weight_tying": False,
        "block_type": "llama",
        "eos_token_id": END,
        "block_size": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return checkpoint


def diffusion_gemma(folder, positions=16, **more):
    text = {key: SHAPE[key] for key in SHAPE if key not in ("rope_theta", "tie_word_embeddings")}
    text |= {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 8,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "num_experts": 6,
        "top_k_experts": 2,
        **more,
        "moe_intermediate_size": 24,
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "position_embedding_size": positions,
    }
    config = transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=vision, canvas_length=6
    )
    model = randomize(transformers.DiffusionGemmaForBlockDiffusion(config), gain=1.3)
    for name, tensor in model.named_parameters():
        if name.endswith("q_norm.weight"):
            tensor *= 0.25  # its attention is not scaled
    model.save_pretrained(folder)
    copy_tokenizer(folder)
    return Random(folder, model)


def llada_moe(folder, v2=False):
    """The first layer is dense."""
    config = own("LLaDAMoEModel", "llada", dense_intermediate_size=96, expert_intermediate_size=24)
    config |= {"moe_layer_freq": [0, 1], "qk_layernorm": True, "block_size": 8}
    config |= {"moe_router_score_function": "softmax", "shared_expert_intermediate_size": None}
    shape = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    shape |= {"mlp_only_layers": [0], "norm_topk_prob": v2}
    if not v2:
        return build(folder, "Qwen3Moe", config, rename=one_matrix_an_expert, **shape)
    config |= {"architectures": ["LLaDAMoEv2ModelLM"], "routed_scaling_factor": 2.5}
    config |= {"shared_expert_intermediate_size": 40}
    sizes = transformers.Qwen3Config(hidden_size=64, intermediate_size=40)
    shared = randomize(transformers.models.qwen3.modeling_qwen3.Qwen3MLP(sizes), seed=1)
    more = {f"model.layers.1.shared_expert.{k}": v for k, v in shared.state_dict().items()}
    checkpoint = build(
        folder, "Qwen3Moe", config, rename=lambda own: one_matrix_an_expert(own) | more, **shape
    )
    layer = checkpoint.model.model.layers[1]
    layer.shared_expert = shared
    layer.mlp.register_forward_hook(lambda _, given, out: 2.5 * out + shared(*given))
    return checkpoint


def llada_moe2(folder):
    return llada_moe(folder, v2=True)


def illada(folder):
    config = own("ILLaDAForCausalLM", "illada", block_size=8, layer_norm_eps=None)
    return build(folder, "Llama", config, tie_word_embeddings=True)


def stable_diffcoder(folder):
    return build(folder, "Llama", own("StableDiffcoderForCausalLM", "llama"))


def a2d_qwen2(folder):
    return build(folder, "Qwen2", own("A2DQwen2LMHeadModel", "a2d-qwen2", block_size=8))


def a2d_llama(folder):
    return build(folder, "Llama", own("A2DLlamaLMHeadModel", "a2d-llama", block_size=8))
