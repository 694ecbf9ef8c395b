"""Masked language models, run by transformers: for filling templates and reading labels."""

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, ModelConfig, require, size
from dllm_backend.models.family import Family
from dllm_backend.models.network import ModelInput, Network, Sizes
from dllm_backend.models.quantized.schemes import as_dequantized
from dllm_backend.models.weights import Weights


class Encoder(Network):
    def __init__(self, architecture: str, config: Config, weights: Weights, head: str) -> None:
        import transformers

        precision = weights.precision
        if precision.quantization != "none":
            raise StartupError("setting quantization does not apply to masked language models")
        model_class = getattr(transformers, architecture)
        model, report = model_class.from_pretrained(
            None,
            config=model_class.config_class.from_dict(as_dequantized(config)),
            state_dict=dict(weights.stored.take_all_dequantized()),
            dtype=precision.dtype,
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise StartupError(f"the checkpoint lacks the tensor {min(missing)}")
        # Pre-training leaves the heads for whole sentences behind.
        spare = [k for k in report["unexpected_keys"] if "pooler" not in k and "seq_rel" not in k]
        if spare:
            raise StartupError(f"the checkpoint has the unexpected tensor {min(spare)}")
        weights.skip(*report["unexpected_keys"])
        weights.adopt(model.to(precision.device))
        if weights.adapters:
            weights.adapters.hook(model)
        self._body, self.head = model.base_model, getattr(model, head)
        self._padding = model.config.pad_token_id or 0

    def __call__(self, inputs: ModelInput) -> Tensor:
        """Every pass holds whole sequences, which transformers wants as padded rows."""
        positions = inputs.positions
        sequence = (positions == 0).cumsum(0) - 1
        shape = int(sequence[-1]) + 1, int(positions.max()) + 1
        tokens = positions.new_full(shape, self._padding)
        is_real = torch.zeros_like(tokens)
        tokens[sequence, positions], is_real[sequence, positions] = inputs.tokens, 1
        hidden: Tensor = self._body(tokens, attention_mask=is_real).last_hidden_state
        return hidden[sequence, positions]

    def rows_in_layers(self, inputs: ModelInput) -> Tensor:
        (firsts,) = (inputs.positions == 0).nonzero(as_tuple=True)
        return firsts.repeat_interleave(int(inputs.positions.max()) + 1)


class Roberta(Family):
    name = "RoBERTa"
    architectures = ("RobertaForMaskedLM",)
    layouts = {"masks": Layout("full")}
    block_size = 32
    mask_token_id = 50264
    closing_tokens = 1
    head_name = "lm_head"
    model_class = "RobertaForMaskedLM"

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        require(config, "is_decoder", False)
        longest = size(config, "max_position_embeddings") - cls.first_position(config)
        return ModelConfig(config, size(config, "vocab_size"), size(config, "hidden_size"), longest)

    @classmethod
    def first_position(cls, config: Config) -> int:
        """RoBERTa numbers its positions from after the padding token's id."""
        return int(config.get("pad_token_id", 1)) + 1

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights) -> Encoder:
        return Encoder(cls.model_class, config.raw, weights, cls.head_name)

    @classmethod
    def sizes(cls, config: ModelConfig) -> Sizes:
        hidden, raw = config.hidden_size, config.raw
        layers = size(raw, "num_hidden_layers") * (4 * hidden + 2 * size(raw, "intermediate_size"))
        return Sizes(0, hidden * (layers + config.vocab_size + config.max_positions), is_tied=None)


class Bert(Roberta):
    name = "BERT"
    architectures = ("BertForMaskedLM",)
    mask_token_id = 103
    head_name = "cls"
    model_class = "BertForMaskedLM"

    @classmethod
    def first_position(cls, config: Config) -> int:
        return 0
