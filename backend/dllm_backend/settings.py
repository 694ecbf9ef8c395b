"""The server's settings. Each is a key of model.json, a flag and a DLLM_ variable."""

import difflib
import json
import logging
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from dllm_backend.errors import StartupError
from dllm_backend.validation import (
    Drafting,
    Fields,
    Integer,
    JsonObject,
    Number,
    Text,
    parse_fields,
    parse_json,
    unknown_name,
)
from dllm_client.protocol.keys import ADMIN_KEY_VARIABLE, KEY_VARIABLE

logger = logging.getLogger(__name__)

VARIABLE_PREFIX = "DLLM_"
USUAL_MAX_LORAS = 8
ADAPTERS_FILE = "multi_lora.json"  # as in Triton's vLLM backend
BUNDLED_MODEL = Path(__file__).parent / "bundled"
# By the setting `model`. No hub id has a colon.
BUNDLED_MODELS = {
    None: BUNDLED_MODEL,
    "bundled:toy": BUNDLED_MODEL,
    "bundled:agent": BUNDLED_MODEL.with_name("bundled_agent"),
}
# The settings that may name something on disk, each with the test for that.
PATH_SETTINGS = {
    "model": os.path.isdir,
    "tokenizer": os.path.isdir,
    "chat_template": os.path.isfile,
}


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _split_names(value: object) -> object:
    if not isinstance(value, str):
        return value
    return parse_json(value, "it") if value.startswith("[") else value.replace(",", " ").split()


def _named_paths(value: object) -> object:
    """From JSON, from NAME=PATH pairs in one text, or from a list of those as a flag gives it."""
    if isinstance(value, str):
        value = parse_json(value, "it") if value.lstrip().startswith("{") else shlex.split(value)
    if isinstance(value, list):
        pairs = [str(item).partition("=")[::2] for item in value]
        if not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
            raise ValueError("write each as NAME=PATH, under a name of its own")
        return dict(pairs)
    if isinstance(value, dict):
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in value.items()}
    return value


Count = Annotated[Integer, Field(ge=1)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)]
Names = Annotated[list[str], BeforeValidator(_split_names)]
AdapterName = Annotated[Text, Field(min_length=1, max_length=256)]
Location = Annotated[Text, Field(min_length=1)]
NamedPaths = Annotated[dict[AdapterName, Location], BeforeValidator(_named_paths)]


class Settings(Fields):
    model: str | None = Field(
        None, min_length=1, description="Hub id or folder, perhaps an adapter's."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    tokenizer: str | None = Field(None, description="Hub id or folder, if not the model's own.")
    family: str | None = Field(None, description="The model's family, such as llada2.1.")
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file that replaces the checkpoint's template."
    )
    trust_remote_code: bool = Field(False, description="Allow checkpoint code to run.")
    served_model_name: str | None = Field(
        None, min_length=1, description="The name that the OpenAI gateway reports."
    )
    lora_modules: NamedPaths = Field({}, description="Adapters, each as NAME=PATH.")
    enable_lora: bool | None = Field(None, description="Keep room for adapters that load later.")
    max_loras: Count | None = Field(None, le=64, description="Adapters in one pass.")
    max_lora_rank: Count | None = Field(None, le=1024, description="Their largest rank.")
    worker: Literal["torch", "sglang"] = Field("torch", description="What runs the model.")
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The type to compute in."
    )
    quantization: Literal["none", "int8", "int4", "fp8"] = Field(
        "none", description="Lossy storage of the weights."
    )
    tensor_parallel_size: Count = Field(1, le=64, description="Devices to split the model over.")
    block_size: Count | None = Field(None, le=1024, description="Canvas width, in tokens.")
    mask_token_id: Integer | None = Field(None, ge=0, description="Marks an open position.")
    algorithm: str | None = Field(None, description="The default decoding algorithm.")
    algorithm_config: JsonObject = Field({}, description="That algorithm's parameters, as JSON.")
    draft_states: Drafting = Field(
        0, description="Guesses at a canvas's next states that share its pass: a number, or auto."
    )
    approximate_cache: Literal["none", "prefix", "dual"] = Field(
        "none", description="A lossy cache, for families with full attention."
    )
    batching: Literal["fdfo", "sync"] = Field(
        "fdfo", description="Whether a finished block leaves at once or waits for its batch."
    )
    overlap: bool | None = Field(None, description="Launch a step before reading the last.")
    schedule_policy: Literal["fcfs", "lpm", "dfs-weight", "lof", "random"] = Field(
        "fcfs", description="The order in which waiting requests of one priority start."
    )
    prefix_cache: bool = Field(True, description="Reuse the keys and values of known prefixes.")
    max_model_len: Count | None = Field(None, description="The longest prompt plus answer.")
    max_total_tokens: Count | None = Field(None, description="The KV pool's size, in tokens.")
    gpu_memory_utilization: Number | None = Field(
        None, gt=0, le=1, description="The share of a card that this model may take in all."
    )
    max_batch_tokens: Count | None = Field(None, description="Rows in one pass.")
    chunked_prefill_size: Count | None = Field(None, description="Prompt rows in one pass.")
    max_running_requests: Count = Field(128, description="Sequences that run at once.")
    max_waiting_requests: Integer = Field(1024, ge=0, description="Further requests held.")
    max_images: Integer = Field(16, ge=0, le=256, description="In a prompt; 0 loads no tower.")
    request_timeout: Number = Field(600, gt=0, description="Seconds from a request's arrival.")
    shutdown_grace: Number = Field(
        30, ge=0, le=86400, description="Seconds for open requests to finish after SIGTERM."
    )
    shutdown_delay: Number = Field(
        0, ge=0, le=3600, description="Seconds to keep taking gRPC requests after SIGTERM."
    )
    pooling: Literal["mean", "last"] = Field("mean", description="How embeddings are pooled.")
    plugins: Names = Field([], description="Packages to search, separated by commas.")
    kernels: Literal["auto", "untuned", "plain"] = Field(
        "auto", description="Checked and timed on this device, only checked, or torch's own."
    )
    cuda_graphs: bool = Field(True, description="Replay passes as CUDA graphs.")
    stall_timeout: Number = Field(300, gt=0, description="Seconds before a pass counts as stuck.")
    sglang_args: JsonObject = Field({}, description="Further SGLang server arguments, as JSON.")
    log_level: LogLevel = Field("info", description="The least that is logged.")
    log_requests: bool = Field(False, description="Log a line, without text, for each request.")

    # Where each given setting came from, for the start-up summary.
    _origins: dict[str, str] = PrivateAttr({})

    @property
    def max_open_requests(self) -> int:
        return self.max_running_requests + self.max_waiting_requests

    @property
    def adapters_per_pass(self) -> int:
        return self.max_loras or min(len(self.lora_modules), USUAL_MAX_LORAS) or 1

    @property
    def lora_settings(self) -> list[str]:
        """Those that ask for room for adapters."""
        names = "lora_modules", "max_loras", "max_lora_rank", "enable_lora"
        return [name for name in names if getattr(self, name)]

    @model_validator(mode="after")
    def _check_adapters(self) -> "Settings":
        for name in self.lora_settings:
            if self.enable_lora is False:
                raise ValueError(f"setting {name} contradicts enable_lora false")
            if self.worker != "torch":
                raise ValueError(f"setting {name} needs the torch worker")
        return self

    @model_validator(mode="after")
    def _check_worker(self) -> "Settings":
        if self.worker != "sglang" and self.sglang_args:
            raise ValueError("setting sglang_args needs the sglang worker")
        return self


def load_settings(
    file: Path, flags: Mapping[str, Any] | None = None, *, fixed: Collection[str] = ()
) -> Settings:
    """Flags beat variables, which beat the file. No variable sets a key of `fixed`."""
    try:
        stored, variables, flags = read_file(file), _read_variables(os.environ), flags or {}
        for key in sorted(variables.keys() & set(fixed)):
            del variables[key]
            logger.warning(
                "%s is not applied to %s: the repository holds several models, each with its own",
                *(_variable(key), file.parents[1].name),
            )
        settings = parse_fields(Settings, values := {**stored, **variables, **flags}, "setting")
        if listed := _read_adapters(file.with_name(ADAPTERS_FILE)):
            values["lora_modules"] = listed | settings.lora_modules
            settings = parse_fields(Settings, values, "setting")
    except ValueError as error:
        raise StartupError(str(error)) from None
    settings._origins = {"lora_modules": ADAPTERS_FILE} if listed else {}
    settings._origins |= dict.fromkeys(stored, file.name)
    settings._origins |= {key: _variable(key) for key in variables} | dict.fromkeys(flags, "flag")
    return settings


def _variable(key: str) -> str:
    return VARIABLE_PREFIX + key.upper()


def read_file(file: Path) -> dict[str, Any]:
    values = _read_object(file)
    for key, exists in PATH_SETTINGS.items():
        name = values.get(key)
        if isinstance(name, str) and name and exists(file.parent / name):
            values[key] = str(file.parent / name)
    if isinstance(modules := values.get("lora_modules"), dict):
        values["lora_modules"] = _anchored(modules, file.parent)
    return values


def with_whole_paths(settings: Settings) -> Settings:
    """For a process that starts in another folder."""
    paths: dict[str, object] = {}
    for key, exists in PATH_SETTINGS.items():
        if (name := getattr(settings, key)) and exists(path := Path(name).expanduser()):
            paths[key] = str(path.absolute())
    if settings.lora_modules:
        paths["lora_modules"] = _anchored(settings.lora_modules, Path())
    return settings.model_copy(update=paths)


def _anchored(modules: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With the whole path of each adapter that is a folder as seen from there."""
    paths = {k: folder / Path(v).expanduser() for k, v in modules.items() if v and type(v) is str}
    return {**modules, **{k: str(path.absolute()) for k, path in paths.items() if path.is_dir()}}


def _read_adapters(file: Path) -> dict[str, Any]:
    return _anchored(_read_object(file), file.parent) if file.exists() else {}


def _read_object(file: Path) -> dict[str, Any]:
    try:
        # From bytes, json finds the encoding itself: UTF-8 with or without a mark, or UTF-16.
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"can't read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return values


def _read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    keys = {_variable(key): key for key in Settings.model_fields}
    values = {}
    for name, value in environment.items():
        if name in keys:
            if value:
                values[keys[name]] = value
        elif name.startswith(VARIABLE_PREFIX) and name not in (KEY_VARIABLE, ADMIN_KEY_VARIABLE):
            message = unknown_name("variable", name, keys)
            if difflib.get_close_matches(name, keys, cutoff=0.85):
                raise ValueError(message)
            # Not a slip of the hand: Kubernetes sets DLLM_PORT for a service named dllm.
            logger.warning("%s", message)
    return values
