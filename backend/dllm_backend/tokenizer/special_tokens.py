"""The mask and the stop tokens. What the checkpoint says beats what its family assumes."""

import logging
from itertools import takewhile

from dllm_backend.errors import StartupError
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family
from dllm_backend.models.identify import log_guess
from dllm_backend.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def find_mask(
    checkpoint: Checkpoint,
    family: type[Family],
    tokenizer: Tokenizer,
    setting: int | None,
    vocab_size: int,
) -> int | None:
    if "masks" not in family.layouts:
        if setting is not None:
            raise StartupError(f"setting mask_token_id does not apply: {family.name} uses no masks")
        return None
    candidates = {"the settings": setting}
    for file in ("config.json", "generation_config.json"):
        candidates[file] = next(iter(checkpoint.token_ids(file, "mask_token_id")), None)
    candidates["the tokenizer"] = tokenizer.pretrained.mask_token_id
    named = {source: token for source, token in candidates.items() if token is not None}
    usual = family.usual_mask(checkpoint.read_json("config.json"))
    source, mask = next(iter(named.items()), (f"the family {family.name}", usual))
    if mask is None or mask not in range(vocab_size):
        raise StartupError(
            f"mask_token_id is {mask} in {source}, outside the vocabulary of {vocab_size}; "
            "give the right one in the setting mask_token_id"
        )
    if not named:
        log_guess("mask_token_id", mask, f"the checkpoint names none, and {family.name} uses that")
    for other, token in named.items():
        if token != mask:
            logger.warning(
                "the mask is %d as in %s, not %d as in %s; the setting mask_token_id decides",
                *(mask, source, token, other),
            )
    return mask


def find_stops(
    checkpoint: Checkpoint, family: type[Family], tokenizer: Tokenizer, vocab_size: int
) -> frozenset[int]:
    """Checkpoints often list the end of a text, and not the end of a turn, or the reverse."""
    listed = checkpoint.token_ids("generation_config.json", "eos_token_id")
    named = listed or checkpoint.token_ids("config.json", "eos_token_id")
    if outside := [token for token in named if not 0 <= token < vocab_size]:
        logger.warning("eos_token_id %s is outside the vocabulary, and ends no answer", outside)
    turn_ends = {_first_marker(ending, tokenizer) for ending in tokenizer.template.endings} - {None}
    stops = {*named, tokenizer.pretrained.eos_token_id, *turn_ends}
    stops.update(map(tokenizer.added_ids.get, family.stop_markers))

    if not listed or (tokenizer.template.exists and not turn_ends):
        # With another vocabulary, a family's number would be an ordinary word.
        has = tokenizer.token_bytes.has
        usual = {t for t in family.stop_token_ids if t in tokenizer.added or not has(t)}
        if guessed := sorted(token for token in usual - stops if token < vocab_size):
            logger.warning(
                "guessed that %s end an answer, as usual for %s. A request overrides it with "
                "ignore_eos and stop_token_ids",
                *(guessed, family.name),
            )
            stops.update(guessed)
    return frozenset(token for token in stops if token is not None and 0 <= token < vocab_size)


def _first_marker(text: str, tokenizer: Tokenizer) -> int | None:
    """Of the added tokens that the text starts with, the first special one, or else the first."""
    try:
        tokens = tokenizer.encode(text, add_special_tokens=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise StartupError(
            f"the tokenizer can't encode the chat template's text ({error}); "
            "see that tokenizer_class in tokenizer_config.json suits its vocabulary"
        ) from None
    visible = (token for token in tokens if tokenizer.decode([token]).strip())
    markers = list(takewhile(tokenizer.added.__contains__, visible))
    return min(markers, key=lambda token: token not in tokenizer.special_ids, default=None)
