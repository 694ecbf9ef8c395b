"""Reads all that a checkpoint says about itself, which needs none of its weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family, ImageProcessor, ModelInfo
from dllm_backend.models.identify import find_block_size, find_family, setting_name
from dllm_backend.models.quantized.schemes import read_schemes
from dllm_backend.settings import Settings
from dllm_backend.tokenizer.pretrained import load_pretrained
from dllm_backend.tokenizer.special_tokens import find_mask, find_stops
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.validation import brief

CONTEXTS = {"grid": "by blocks", "causal": "causal", "full": "full"}


def describe(
    checkpoint: Checkpoint, settings: Settings, families: Iterable[type[Family]]
) -> tuple[ModelInfo, Tokenizer]:
    raw = checkpoint.read_json("config.json")
    generation = checkpoint.read_json("generation_config.json", optional=True)
    if settings.worker == "torch":
        read_schemes(checkpoint)  # to refuse a format before its weights are fetched
    with naming_missing_keys(checkpoint):
        family = find_family(checkpoint, families, settings.family)
        config = family.read_config(raw)
        algorithm_defaults = family.read_algorithm_defaults(raw, generation)
    block_size = find_block_size(checkpoint, family, settings.block_size)

    pretrained = load_pretrained(
        tokenizer_source(checkpoint, settings),
        trust_remote_code=settings.trust_remote_code,
        tokenizer_type=family.tokenizer_type,
    )
    tokenizer = Tokenizer(pretrained, settings.chat_template, family.headers)
    mask = find_mask(checkpoint, family, tokenizer, settings.mask_token_id, config.vocab_size)
    stops = find_stops(checkpoint, family, tokenizer, config.vocab_size)
    return ModelInfo(family, config, block_size, mask, stops, algorithm_defaults), tokenizer


def tokenizer_source(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    if not settings.tokenizer:
        return checkpoint
    return Checkpoint.open(settings.tokenizer, with_code=settings.trust_remote_code)


def find_images(
    checkpoint: Checkpoint,
    info: ModelInfo,
    tokenizer: Tokenizer,
    settings: Settings,
    processors: Iterable[type[ImageProcessor]],
) -> ImageProcessor | str:
    """The processor, or why the server takes no images."""
    own = [p for p in processors if set(p.architectures) & set(info.family.architectures)]
    raw = checkpoint.read_json("config.json")
    if not own:
        return f"{info.family.name} is a text model"
    if settings.worker != "torch":
        return f"the {settings.worker} worker can't take them"
    if not settings.max_images:
        return "the setting max_images is 0"
    try:
        # The last one found, so that a plugin's replaces ours.
        encode = partial(tokenizer.encode, add_special_tokens=False)
        processor = own[-1](checkpoint.folder, raw, encode)
    except (OSError, ValueError) as error:
        return f"the checkpoint's image processor can't be loaded: {error!a:.200}"
    if processor.placeholder not in tokenizer.special_ids:  # or a user's text could write it
        return (
            f"the image placeholder, {processor.placeholder}, is no special token of the tokenizer"
        )
    return processor


@contextmanager
def naming_missing_keys(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except KeyError as error:  # families read config.json as a plain mapping
        raise StartupError(
            f"config.json of {checkpoint.name} lacks {error.args[0]}; "
            "add it, or name the right family in the setting family"
        ) from error


def summary(
    settings: Settings,
    info: ModelInfo,
    tokenizer: Tokenizer,
    algorithm: Algorithm,
    kernels: Kernels,
    capacity: Capacity,
    no_images: str | None,
) -> str:
    def tokens(ids: Iterable[int | None]) -> str:
        shown = sorted(token for token in ids if token is not None)
        return ", ".join(f"{token} {tokenizer.decode([token])!r}" for token in shown) or "none"

    has_template = tokenizer.template.exists
    own_template = "the checkpoint's" if has_template else "none, so only raw prompts"
    parameters = "".join(f", {name} {value}" for name, value in algorithm)
    quantized = "" if settings.quantization == "none" else f", weights in {settings.quantization}"
    cache = settings.approximate_cache
    lossy = "" if cache == "none" else f", with the lossy {cache} cache"
    precision = kernels.target
    dtype = str(precision.dtype).removeprefix("torch.")
    ranks = f", {settings.tensor_parallel_size} ranks" * (settings.tensor_parallel_size > 1)
    given = [
        f"{key} {brief(getattr(settings, key))} ({settings._origins.get(key, 'argument')})"
        for key in sorted(settings.model_fields_set)
    ]
    rows = {
        "family": setting_name(info.family.name),
        "attention": f"{CONTEXTS[info.layout.context]}, block size {info.block_size}{lossy}",
        "algorithm": algorithm.name + parameters,
        "tokenizer": type(tokenizer.pretrained).__name__,
        "chat template": settings.chat_template or own_template,
        "tool calls": tokenizer.dialect.syntax.name if has_template else "none",
        "images": f"none: {no_images}" if no_images else f"up to {settings.max_images} a prompt",
        "mask token": tokens([info.mask_token_id]),
        "stop tokens": tokens(info.stop_token_ids),
        "worker": f"{settings.worker} on {precision.device} in {dtype}{quantized}{ranks}",
        "kernels": f"\n  {'':15}".join(kernels.summary()),
        "context": f"{capacity.max_model_len} tokens, KV pool of {capacity.total_tokens} tokens",
        "settings": ", ".join(given) or "none given",
    }
    if room := info.adapters:
        names = [*map(brief, settings.lora_modules), *["one for drafts"] * bool(room.drafting)]
        rows["adapters"] = ", ".join([f"room for {room.per_pass} of rank {room.rank}", *names])
    lines = "".join(f"\n  {name:15}{value}" for name, value in rows.items())
    return f"serving {settings.model or 'the bundled model'}{lines}"
