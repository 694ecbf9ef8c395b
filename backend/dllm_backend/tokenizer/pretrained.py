"""Has transformers load a checkpoint's tokenizer, without the checkpoint's code where it can."""

import logging
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerFast

from dllm_backend.errors import StartupError
from dllm_backend.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

WHOLE_FILE = "tokenizer.json"
GENERIC_CLASS = ("PreTrainedTokenizerFast", "TokenizersBackend")  # its two names
WAY_OUT = "name a folder or hub id that has the tokenizer in the setting tokenizer"


def load_pretrained(
    checkpoint: Checkpoint, *, trust_remote_code: bool = False, tokenizer_type: str | None = None
) -> Any:
    """`tokenizer_type` names the tokenizer in transformers that can replace a checkpoint's code."""
    options = checkpoint.read_json("tokenizer_config.json", optional=True)
    offered = options.get("auto_map") or {}
    has_code = "AutoTokenizer" in offered or isinstance(offered, list)
    if trust_remote_code and has_code and (own := _from_own_code(checkpoint)):
        return own
    try:
        tokenizer = _from_transformers(checkpoint, has_code, tokenizer_type)
        _ = tokenizer.backend_tokenizer
    except Exception as error:
        raise StartupError(
            f"can't load the tokenizer of {checkpoint.name} from {WHOLE_FILE} or by the "
            f"tokenizer_class of tokenizer_config.json; {WAY_OUT}. The cause: {_brief(error)}"
        ) from None
    _require_vocabulary(checkpoint, tokenizer)
    return tokenizer


def _from_own_code(checkpoint: Checkpoint) -> Any:
    try:
        tokenizer = _automatic(checkpoint, trust_remote_code=True)
        _ = tokenizer.backend_tokenizer  # which streaming and grammars need, and slow ones lack
    except Exception as error:
        logger.warning("the checkpoint's tokenizer code is not used: %s", _brief(error))
        return None
    return tokenizer


def _from_transformers(checkpoint: Checkpoint, has_code: bool, tokenizer_type: str | None) -> Any:
    if not has_code and _is_generic(checkpoint):  # AutoTokenizer takes 2 s to import
        return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    try:
        return _automatic(checkpoint, trust_remote_code=False)
    except ValueError:  # among other things, how it refuses a class that is only checkpoint code
        if not has_code:
            raise
    is_whole = (checkpoint.folder / WHOLE_FILE).is_file()
    if is_whole or not tokenizer_type:
        tokenizer, guess = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder), WHOLE_FILE
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, tokenizer_type=tokenizer_type
        )
        guess = f"transformers' {tokenizer_type} tokenizer"
    logger.warning(
        "guessed that %s does what the checkpoint's tokenizer code does; "
        "the setting tokenizer overrides it",
        guess,
    )
    return tokenizer


def _is_generic(checkpoint: Checkpoint) -> bool:
    """Whether it names the generic class, and transformers has no other for its model type."""
    named = checkpoint.read_json("tokenizer_config.json", optional=True).get("tokenizer_class")
    kind = checkpoint.read_json("config.json", optional=True).get("model_type", "")
    return named in GENERIC_CLASS and kind not in CONFIG_MAPPING


def _automatic(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    # These keys choose the class. The whole config may need checkpoint code that does not run.
    raw = checkpoint.read_json("config.json", optional=True)
    keys: dict[str, Any] = {
        key: raw[key] for key in ("model_type", "model_name", "tokenizer_class") if key in raw
    }
    kind = keys.get("model_type", "")
    config = (CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else PreTrainedConfig).from_dict(keys)  # noqa: SIM401
    return transformers.AutoTokenizer.from_pretrained(
        checkpoint.folder, config=config, trust_remote_code=trust_remote_code
    )


def _require_vocabulary(checkpoint: Checkpoint, tokenizer: Any) -> None:
    """Without its files, transformers makes a tokenizer that is empty or merges nothing."""
    if (checkpoint.folder / WHOLE_FILE).is_file() or type(tokenizer) is PreTrainedTokenizerFast:
        return
    for file in tokenizer.vocab_files_names.values():
        if file != WHOLE_FILE and not (checkpoint.folder / file).is_file():
            raise StartupError(
                f"{checkpoint.name} has neither {WHOLE_FILE} nor {file}; add one, or {WAY_OUT}"
            )


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
