"""What a checkpoint says of its prompts, mask, blocks and stop tokens, read with no setting."""

import re
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from dllm_backend.check.recipes import Recipe, find_recipe
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.errors import StartupError
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family, ModelInfo
from dllm_backend.models.identify import find_family
from dllm_backend.settings import Settings
from dllm_backend.tokenizer.pretrained import load_pretrained


class Reference:
    """Settings count only where the checkpoint can't be read without them: the family of an
    architecture that we don't know, and a tokenizer if it has none.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.config = checkpoint, (config := checkpoint.read_json("config.json"))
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
        masks = (
            self.tokenizer.mask_token_id,
            config.get("mask_token_id"),
            generation.get("mask_token_id"),
        )
        self.mask_token_id = next((m for m in masks if m is not None), recipe.mask_token_id)
        if recipe.is_left_to_right or recipe.starts_from_noise:
            self.mask_token_id = None

    def request(self, prompt: str) -> tuple[dict[str, Any], list[int], list[int]]:
        """Its fields for the server, and the right tokens before and after the answer."""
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
        return stops | {
            t for t in (self.tokenizer.eos_token_id, self._end_of_turn()) if t is not None
        }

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
        turns = [
            {"role": role, "content": f"{role} speaks"} for role in ("user", "assistant", "user")
        ]
        text = ""
        for conversation in (turns, [{"role": "system", "content": "be brief"}, *turns]):
            with suppress(Exception):  # there is no template, or it takes no such conversation
                text = text or self.tokenizer.apply_chat_template(conversation, tokenize=False)
        rest, added = text.partition("assistant speaks")[2], self.tokenizer.added_tokens_decoder
        ids = {token.content: index for index, token in added.items() if token.content.strip()}
        marker = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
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
