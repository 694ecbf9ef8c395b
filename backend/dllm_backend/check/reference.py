"""How a checkpoint's authors run it: its prompts, mask, blocks, attention and stop tokens.

The recipes repeat what the families declare, on purpose: a reference that shared their facts could
not show one to be wrong.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family, ModelInfo
from dllm_backend.models.identify import find_family
from dllm_backend.settings import Settings
from dllm_backend.tokenizer.pretrained import load_pretrained
from dllm_backend.tools.markers import any_of


@dataclass(frozen=True)
class Recipe:
    twin: str | None  # the class in transformers that has the same arithmetic
    layout: Layout
    block_size: int = 32  # these two are for checkpoints that name none
    mask_token_id: int | None = None
    stop_token_ids: tuple[int, ...] = ()  # allowed besides those that the checkpoint names
    padding: str = ""  # an added token that fills the rest of an answer, where there is one
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns of tensor names, in order
    config_keys: Mapping[str, str] = field(default_factory=dict)  # twin's key -> checkpoint's key
    config_defaults: Mapping[str, Any] = field(default_factory=dict)
    template_options: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_type: str | None = None
    closing_tokens: int = 0
    starts_from_noise: bool = False

    @property
    def is_left_to_right(self) -> bool:
        return self.layout.context == "causal" and not self.layout.two_way_canvas

    @classmethod
    def declared_by(cls, family: type[Family]) -> "Recipe":
        """For an architecture that is not in the table: a plugin's, or one of ours renamed."""
        is_ours = family.__module__.startswith("dllm_backend.")
        if is_ours and (recipe := find_recipe(list(family.architectures), family.name)):
            return recipe
        kind, layout = next(iter(family.layouts.items()))
        return cls(
            None,
            layout,
            block_size=family.block_size,
            mask_token_id=family.mask_token_id,
            stop_token_ids=family.stop_token_ids,
            config_keys={"block_size": family.block_size_key},
            template_options=family.template_defaults,
            tokenizer_type=family.tokenizer_type,
            closing_tokens=family.closing_tokens,
            starts_from_noise=kind == "noise",
        )


GRID, FULL, CAUSAL = Layout("grid"), Layout("full"), Layout("causal", shift=True)
QWEN_STOPS = (151643, 151645)
SDAR = Recipe(
    "Qwen3ForCausalLM", GRID, block_size=4, mask_token_id=151669, stop_token_ids=QWEN_STOPS
)
A2D = replace(
    SDAR,
    layout=Layout("grid", grid_ends_with_prompt=True),
    block_size=32,
    template_options={"enable_thinking": False},
)
LLADA_MOE = Recipe(
    "Qwen3MoeForCausalLM",
    FULL,
    mask_token_id=156895,
    stop_token_ids=(156892, 156900),
    config_keys={
        "intermediate_size": "dense_intermediate_size",
        "moe_intermediate_size": "expert_intermediate_size",
    },
    config_defaults={"rms_norm_eps": 1e-5},
)
NEMOTRON_NAMES = {r"^encoder\.": "model.", "^diffusion_head": "lm_head"}
BASES = "Llama", "Qwen2", "Qwen3"
RECIPES = {
    **{f"{base}ForCausalLM": Recipe(f"{base}ForCausalLM", CAUSAL, block_size=1) for base in BASES},
    "SDARForCausalLM": SDAR,
    "SDARMoeForCausalLM": replace(SDAR, twin="Qwen3MoeForCausalLM"),
    **{f"A2D{base}LMHeadModel": replace(A2D, twin=f"{base}ForCausalLM") for base in BASES},
    "StableDiffcoderForCausalLM": Recipe("LlamaForCausalLM", GRID, block_size=4, mask_token_id=5),
    "ILLaDAForCausalLM": Recipe("LlamaForCausalLM", FULL, mask_token_id=5),
    **dict.fromkeys(("LLaDAMoEModel", "LLaDAMoEModelLM", "LLaDAMoEv2ModelLM"), LLADA_MOE),
    "Fast_dLLM_QwenForCausalLM": Recipe(
        "Qwen2ForCausalLM",
        Layout("grid", shift=True, seeds_first_slot=True),
        mask_token_id=151665,
        stop_token_ids=QWEN_STOPS,
        config_keys={"block_size": "bd_size"},
    ),
    "DreamModel": Recipe(
        "Qwen2ForCausalLM",
        Layout("full", shift=True),
        block_size=1024,
        mask_token_id=151666,
        stop_token_ids=QWEN_STOPS,
        padding="<|dlm_pad|>",
        tokenizer_type="qwen2",
    ),
    "NemotronForDecision": Recipe("Ministral3ForCausalLM", FULL, renames=NEMOTRON_NAMES),
    "NemotronLabsDiffusionModel": Recipe(
        "Ministral3ForCausalLM",
        Layout("causal", two_way_canvas=True, seeds_first_slot=True),
        mask_token_id=100,
        renames=NEMOTRON_NAMES,
    ),
    "LLaDA2MoeModelLM": Recipe(
        "Glm4MoeForCausalLM",
        GRID,
        mask_token_id=156895,
        stop_token_ids=(156892, 156900),
        renames={
            "word_embeddings": "embed_tokens",
            r"\.attention\.": ".self_attn.",
            r"\.dense\.": ".o_proj.",
            "query_layernorm": "q_norm",
            "key_layernorm": "k_norm",
            "expert_bias": "e_score_correction_bias",
        },
        config_keys={
            "n_routed_experts": "num_experts",
            "n_shared_experts": "num_shared_experts",
            "attention_bias": "use_qkv_bias",
        },
        config_defaults={"use_qk_norm": True},
    ),
    "LLaDAModelLM": Recipe(
        "LlamaForCausalLM",
        FULL,
        mask_token_id=126336,
        stop_token_ids=(126081, 126348),
        renames={
            r"^model\.transformer\.ff_out": "lm_head",
            r"transformer\.wte": "embed_tokens",
            r"transformer\.ln_f": "norm",
            r"transformer\.blocks": "layers",
            "attn_norm": "input_layernorm",
            "ff_norm": "post_attention_layernorm",
            "([qkv]_proj)": r"self_attn.\1",
            "attn_out": "self_attn.o_proj",
            "up_proj": "mlp.up_proj",
            "ff_proj": "mlp.gate_proj",
            "ff_out": "mlp.down_proj",
        },
        config_keys={
            "vocab_size": "embedding_size",
            "hidden_size": "d_model",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "num_key_value_heads": "n_kv_heads",
            "intermediate_size": "mlp_hidden_size",
            "max_position_embeddings": "max_sequence_length",
            "tie_word_embeddings": "weight_tying",
        },
        config_defaults={"rms_norm_eps": 1e-5},
    ),
    "DiffusionGemmaForBlockDiffusion": Recipe(
        "DiffusionGemmaForBlockDiffusion",
        Layout("causal", two_way_canvas=True),
        block_size=256,
        stop_token_ids=(1, 50, 106),
        config_keys={"block_size": "canvas_length"},
        starts_from_noise=True,
    ),
    "RobertaForMaskedLM": Recipe("RobertaForMaskedLM", FULL, mask_token_id=50264, closing_tokens=1),
    "BertForMaskedLM": Recipe("BertForMaskedLM", FULL, mask_token_id=103, closing_tokens=1),
}


def find_recipe(architectures: list[str], model_name: str) -> Recipe | None:
    name = next((name for name in architectures if name in RECIPES), None)
    if name and name.startswith("A2D") and "mdlm" in model_name.lower():
        return replace(RECIPES[name], layout=FULL)
    return RECIPES[name] if name else None


class Reference:
    """Settings count only where the checkpoint can't be read without them: the family of an
    architecture that we don't know, and a tokenizer if it has none.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint = checkpoint
        self.config = config = checkpoint.read_json("config.json")
        name = PurePath(checkpoint.published_name).name
        if not re.search("mdlm|bd3lm", name.lower()):  # then only the user knows A2D's kind
            name += f"-{settings.family}"
        recipe = find_recipe(config.get("architectures") or [], name)
        self.knows_layout = recipe is not None
        if recipe is None:
            families = PluginCatalog(settings.plugins).find(Family).values()
            recipe = Recipe.declared_by(find_family(checkpoint, families, settings.family))
        self.recipe = recipe
        self.tokenizer = _load_tokenizer(checkpoint, settings, recipe)
        size_key = recipe.config_keys.get("block_size", "block_size")
        in_name = re.search(r"[-_]b(4|8|16|32|64)[-_.]", f"{name.lower()}-")
        is_sdar = "SDAR" in str(config.get("architectures"))
        usual = int(in_name[1]) if in_name and is_sdar else recipe.block_size
        self.block_size: int = config.get(size_key) or config.get("block_size") or usual

        generation = checkpoint.read_json("generation_config.json", optional=True)
        named = [file.get("mask_token_id") for file in (config, generation)]
        masks = [self.tokenizer.mask_token_id, *named]
        self.mask_token_id = next((m for m in masks if m is not None), recipe.mask_token_id)
        if recipe.is_left_to_right or recipe.starts_from_noise:
            self.mask_token_id = None

    def request(self, prompt: str) -> tuple[dict[str, Any], list[int], list[int]]:
        """The request's fields, and the tokens that should stand before and after the answer."""
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            options = {"add_generation_prompt": True, **self.recipe.template_options}
            tokens = self.tokenizer.apply_chat_template(messages, return_dict=False, **options)
            return {"messages": messages}, tokens, []
        tokens = self.tokenizer.encode(prompt)
        end = len(tokens) - self.recipe.closing_tokens
        return {"text_input": prompt}, tokens[:end], tokens[end:]

    def stop_token_ids(self) -> set[int]:
        listed = self.checkpoint.token_ids("generation_config.json", "eos_token_id")
        stops = {*(listed or self.checkpoint.token_ids("config.json", "eos_token_id"))}
        padding = self.tokenizer.get_added_vocab().get(self.recipe.padding)
        others = self.tokenizer.eos_token_id, self._end_of_turn(), padding
        return stops | {token for token in others if token is not None}

    def disagreements(self, served: ModelInfo) -> list[str]:
        """Facts are compared outright, because a few short answers may not depend on them."""
        facts: dict[str, tuple[object, object]] = {
            "mask token": (served.mask_token_id, self.mask_token_id),
            "attention layout": (served.layout, self.recipe.layout),
        }
        if self.recipe.layout.context == "grid":
            facts["block size"] = served.block_size, self.block_size
        needed = {t for t in self.stop_token_ids() if 0 <= t < served.config.vocab_size}
        usual = served.stop_token_ids.intersection(self.recipe.stop_token_ids)
        facts["stop tokens"] = sorted(served.stop_token_ids), sorted(needed | usual)
        return [
            f"{name}: served with {ours}, but the checkpoint has {theirs}"
            for name, (ours, theirs) in facts.items()
            if ours != theirs
        ]

    def _end_of_turn(self) -> int | None:
        roles = "user", "assistant", "user"
        turns = [{"role": role, "content": f"{role} speaks"} for role in roles]
        text = ""
        for conversation in (turns, [{"role": "system", "content": "be brief"}, *turns]):
            with suppress(Exception):  # there is no template, or it takes no such conversation
                text = text or self.tokenizer.apply_chat_template(conversation, tokenize=False)
        rest = text.partition("assistant speaks")[2]
        added = self.tokenizer.added_tokens_decoder
        ids = {token.content: index for index, token in added.items() if token.content.strip()}
        marker = any_of(ids).pattern
        run = re.match(rf"(\s*({marker}))*", rest)
        markers = [ids[content] for content in re.findall(marker, run[0] if run else "")]
        return next((i for i in markers if added[i].special), markers[0] if markers else None)


def _load_tokenizer(checkpoint: Checkpoint, settings: Settings, recipe: Recipe) -> Any:
    trusted, kind = settings.trust_remote_code, recipe.tokenizer_type
    try:
        return load_pretrained(checkpoint, trust_remote_code=trusted, tokenizer_type=kind)
    except StartupError:
        if not settings.tokenizer:
            raise
    other = Checkpoint.open(settings.tokenizer, with_code=trusted)
    return load_pretrained(other, trust_remote_code=trusted, tokenizer_type=kind)
