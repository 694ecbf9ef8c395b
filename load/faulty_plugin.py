"""A plugin that lets a request slow down or break the pass that it is in."""

# mypy: allow-untyped-defs

import time
from typing import Literal

import torch

from dllm_backend.algorithms.low_confidence import LowConfidence
from dllm_backend.inputs.prompts import InputProcessor

# Runs for a minute or so unless something stops it, a block of 8 every pass.
ENDLESS = {
    "algorithm": "faulty",
    "delay": 0.1,
    "threshold": 0,
    "ignore_eos": True,
    "max_tokens": 4000,
}


class Faulty(LowConfidence):
    name = "faulty"

    delay: float = 0
    fault: Literal["none", "exception", "memory", "nan", "scheduler"] = "none"

    def max_steps(self, open_slots):
        if self.fault == "scheduler":
            raise SystemExit("the scheduler's thread ends here")
        return open_slots

    def step(self, canvases, scores, parameters):
        time.sleep(parameters["delay"].max().item())
        if self.fault == "nan":
            scores.logits[:, 7] = torch.nan
        elif self.fault != "none":
            raise {"exception": KeyError, "memory": torch.OutOfMemoryError}[self.fault]("secret")
        return super().step(canvases, scores, parameters)


class Haughty(InputProcessor):
    name = "haughty"

    def tokenize(self, value, chat_template_kwargs):
        raise ValueError("Failed to like this prompt")


class Slow(InputProcessor):
    name = "slow"

    def tokenize(self, value, chat_template_kwargs):
        time.sleep(4)
        return self.tokenizer.encode(value)


class Broken(InputProcessor):
    name = "broken"

    def tokenize(self, value, chat_template_kwargs):
        raise SystemExit("secret")
