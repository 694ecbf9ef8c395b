"""A plugin whose answers are given in advance, since random weights never end a turn."""

import json

import torch

from dllm_backend.plugin import Algorithm


class Scripted(Algorithm):
    name = "scripted"

    script: str = "[]"  # token ids, as JSON
    prompt_length: int = 0

    def guess(self, tokens, leftover, count):
        return (json.loads(self.script)[len(tokens) - self.prompt_length :] + [5] * count)[:count]

    def step(self, canvases, scores, parameters):
        return canvases.settle(canvases.open, canvases.tokens)


class ScriptedNoise(Scripted):
    name = "scripted_noise"
    canvas_kind = "noise"

    def initial_state(self, width, vocabulary):
        return {"conditioning": torch.zeros(width, vocabulary.hidden_size)}


class ScriptedGuesses(Scripted):
    name = "scripted_guesses"
    canvas_kind = "guesses"


def script(tokens, prompt_length, *, noise=False):
    name = "scripted_noise" if noise else "scripted"
    return {"algorithm": name, "script": json.dumps(tokens), "prompt_length": prompt_length}
