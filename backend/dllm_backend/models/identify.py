"""Which family a checkpoint belongs to, and its block size. Every guess is logged."""

import logging
from collections.abc import Iterable
from pathlib import PurePath

from dllm_backend.errors import StartupError
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config, size
from dllm_backend.models.family import Family

logger = logging.getLogger(__name__)


def log_guess(setting: str, value: object, reason: str) -> None:
    logger.warning(
        "guessed %s %s: %s. The setting %s (--%s) overrides it",
        *(setting, value, reason, setting, setting.replace("_", "-")),
    )


def setting_name(name: str) -> str:
    """A family's name as the setting `family` spells it."""
    return name.lower().replace(" ", "-")


def find_family(
    checkpoint: Checkpoint, known: Iterable[type[Family]], named: str | None = None
) -> type[Family]:
    families = {setting_name(family.name): family for family in known}
    if named is not None:
        if setting_name(named) not in families:
            raise StartupError(f"setting family is {named!r}: it must be one of {_list(families)}")
        return families[setting_name(named)]

    config = checkpoint.read_json("config.json")
    architectures = config.get("architectures") or []
    if not isinstance(architectures, list):
        raise StartupError("architectures in config.json must be a list")
    fitting = [f for f in families.values() if any(a in f.architectures for a in architectures)]
    if (family := _claimant(fitting, config, checkpoint.published_name)) is None:
        supported = {name for family in families.values() for name in family.architectures}
        raise StartupError(
            f"config.json of {checkpoint.name} has, under architectures, the unsupported "
            f"architecture {_list(architectures) or '(none)'}; supported: {_list(supported)}. "
            "If it is one of these renamed, name it in the setting family; else add a plugin"
        )
    # The families that fit this config, and that only the model's name tells apart.
    twins = {twin.name for f in fitting if (twin := _claimant(fitting, config, f.name))}
    name = PurePath(checkpoint.published_name).name
    if doubt := family.doubt(checkpoint, name):
        raise StartupError(
            f"can't tell which model {checkpoint.name} is: {doubt}. Name its family in the "
            f"setting family (--family), which is one of {_list(families)}"
        )
    if len(twins) > 1:
        reason = (
            f"{' and '.join(sorted(map(setting_name, twins)))} have the same config.json, "
            f"and the model's name is {name!r}"
        )
        log_guess("family", setting_name(family.name), reason)
    return family


def find_block_size(checkpoint: Checkpoint, family: type[Family], setting: int | None) -> int:
    config = checkpoint.read_json("config.json")
    name = PurePath(checkpoint.published_name).name
    keys = [key for key in (family.block_size_key, "block_size") if config.get(key)]
    own = size(config, keys[0]) if keys else family.block_size_in(name) or family.block_size
    if family.has_one_width and setting not in (None, own):
        raise StartupError(f"setting block_size is {setting}: {family.name} works only at {own}")
    # Only a model with block attention was trained for one size. For others any size works.
    is_trained = any(layout.context == "grid" for layout in family.layouts.values())
    if is_trained and not keys and not setting and not family.has_one_width:
        source = f"the name {name!r} says" if family.block_size_in(name) else f"{family.name} uses"
        log_guess("block_size", own, f"config.json names none, and {source} that")
    return setting or own


def _claimant(families: list[type[Family]], config: Config, name: str) -> type[Family] | None:
    claiming = [family for family in families if family.claims(config, name)]
    return max(claiming, key=lambda family: len(family.__mro__), default=None)


def _list(names: Iterable[object]) -> str:
    return ", ".join(sorted(map(str, names)))
