"""Adapters that PEFT writes, under the names that each family's checkpoint has."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import Random
from support.weights import tensors_of

WEIGHTS, CONFIG, PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."


def adapt(checkpoint, folder, seed=0, **config):
    """The checkpoint's model is changed. By default, every linear layer but the head is adapted."""
    model = checkpoint.model
    layers = {k: v for k, v in model.named_modules() if isinstance(v, torch.nn.Linear)}
    stored = tensors_of(checkpoint.folder)
    names = {name: _stored_name(name, layer.weight, stored) for name, layer in layers.items()}
    usual = [k for k in layers if not any(x in k for x in ("lm_head", "vision", "router"))]
    config = {"r": 8, "lora_alpha": 16, "target_modules": "|".join(usual)} | config
    torch.manual_seed(seed)
    model.name_or_path = str(checkpoint.folder)
    model.config.model_type = "own"  # as in the authors' code. PEFT retargets transformers' MoE.
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config)).eval()
    fused = [k for k, own in names.items() if own.endswith("query_key_value")]
    fused = [name for name in fused if hasattr(model.get_submodule(name), "lora_A")]
    for name in fused:  # one layer in the authors' code, so its three parts share a factor
        first = model.get_submodule(name.rpartition(".")[0]).q_proj
        model.get_submodule(name).lora_A.default.weight.data.copy_(first.lora_A.default.weight)
    adapted.requires_grad_(False).save_pretrained(folder)
    if any(name != own for name, own in names.items()):
        _rename(folder / WEIGHTS, names, list(layers))
    return Random(folder, adapted)


def _stored_name(name, weight, stored):
    if "self_attn" in name and (fused := _fused_name(name)) + ".weight" in stored:
        return fused
    if f"{name}.weight" in stored or not any(k.startswith(("encoder.", "model.")) for k in stored):
        return name
    same = (k for k, v in stored.items() if v.shape == weight.shape and torch.equal(v, weight))
    is_tied = name == "lm_head" or name.startswith("model.encoder.")
    own = next(same, name).removesuffix(".weight")
    return name if is_tied and ("embed" in own or "decoder" in own) else own


def _fused_name(name):
    stem, _, last = name.replace("self_attn", "attention").rpartition(".")
    return f"{stem}.query_key_value" if last != "o_proj" else name


def _rename(file, names, order):
    old, new = load_file(file), {}
    for name in order:
        for factor in "AB":
            tensor = old.pop(f"{PREFIX}{name}.lora_{factor}.weight", None)
            key = f"{PREFIX}{names[name]}.lora_{factor}.weight"
            if tensor is not None:
                new[key] = torch.cat([new[key], tensor]) if key in new and factor == "B" else tensor
    save_file(old | new, file)


def edit(folder, tensors=None, **config):
    """`tensors` is given the adapter's, to change in place."""
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    if tensors:
        tensors(own := {k: v.clone() for k, v in load_file(folder / WEIGHTS).items()})
        save_file(own, folder / WEIGHTS)
    return folder
