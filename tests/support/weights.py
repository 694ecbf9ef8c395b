"""Other weights for a checkpoint, and figures that tell which ones an engine has."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from support.engine import ask
from support.oracle import random_prompt


def scores(engine, **more):
    options = {"max_tokens": 1, "logprob_token_ids": list(range(5, 200)), "seed": 0} | more
    if engine.build.info.family.algorithm != "jacobi":
        options["diffusion_max_steps"] = 2  # the second sees DiffusionGemma's soft embedding
    outputs = engine.run([ask(random_prompt(n, n), **options) for n in (3, 20)])
    return torch.tensor([[v for _, v in o.samples[0].logprobs[0].alternatives] for o in outputs])


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def saved(folder, name, tensors):
    copy = folder.with_name(f"{name}-{folder.name}")
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({k: v.contiguous() for k, v in tensors.items()}, copy / "model.safetensors")
    return copy


def trained(tensors):
    generator = torch.Generator().manual_seed(0)
    return {
        name: (own * (1 + 0.3 * torch.randn(own.shape, generator=generator))).to(own.dtype)
        for name, own in tensors.items()
    }
