"""Changes to a model while it serves: its adapters, its weights, and its hold on the device."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field

from dllm_backend.engine.adapters import check_adapter
from dllm_backend.errors import EngineDown, InvalidRequest, RequestError, StartupError, Unavailable
from dllm_backend.inputs.builder import RequestBuilder, as_output
from dllm_backend.kernels.target import synchronize
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.peft import read_adapter
from dllm_backend.models.updates import FolderUpdate, TensorUpdate
from dllm_backend.request import Output
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.pausing import PauseMode
from dllm_backend.settings import AdapterName, Location
from dllm_backend.validation import Fields, Integer, Text, brief, parse_fields
from dllm_backend.workers.memory import is_out_of_memory
from dllm_backend.workers.torch_runner import TorchRunner
from dllm_backend.workers.worker import ThreadedWorker
from dllm_client.protocol.results import FIRST_WEIGHT_VERSION

logger = logging.getLogger(__name__)


class UnloadLora(Fields):
    lora_name: AdapterName


class LoadLora(UnloadLora):
    lora_path: Location
    load_inplace: bool = False


class NewVersion(Fields):
    weight_version: (
        Annotated[
            Text, Field(max_length=256), BeforeValidator(lambda v: str(v) if type(v) is int else v)
        ]
        | None
    ) = None
    abort_all_requests: bool = False


class UpdateFromDisk(NewVersion):
    model_path: Location
    flush_cache: Literal[True] = True


class Pause(Fields):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class Sleep(Fields):
    mode: PauseMode = "abort"
    level: Integer = Field(1, ge=1, le=2)  # both keep the weights on the host


class WakeUp(Fields):
    tags: list[Literal["weights", "kv_cache"]] = []


class ResetCache(Fields):
    reset_running_requests: bool = True  # they always are, which changes no answer


class Admin:
    """Safe on any thread but the scheduler's. One call runs at a time, and raises RequestError."""

    def __init__(self, scheduler: DllmScheduler, build: RequestBuilder) -> None:
        self._scheduler, self._pauser, self._build = scheduler, scheduler.pauser, build
        self._worker = cast(ThreadedWorker, scheduler.worker)
        self._lock = threading.Lock()
        self._version, self._updates = FIRST_WEIGHT_VERSION, 0
        self._is_paused = self._is_asleep = False
        self._torn: set[str] = set()  # the weights of an update that failed midway

    def call(self, given: object) -> Output:
        """`given` has the fields of one of the gateway's routes, and its name as `call`."""
        calls: dict[str, tuple[type[Fields], Callable[[Any], None]]] = {
            "load_lora_adapter": (LoadLora, self._load_lora),
            "unload_lora_adapter": (UnloadLora, self._unload_lora),
            "update_weights_from_disk": (UpdateFromDisk, lambda o: self._update(o.model_path, o)),
            "pause": (Pause, self._pause),
            "resume": (Fields, self._resume),
            "sleep": (Sleep, self._sleep),
            "wake_up": (WakeUp, self._wake_up),
            "reset_prefix_cache": (ResetCache, self._reset_cache),
        }
        fields = dict(given) if isinstance(given, dict) else {}
        if not isinstance(name := fields.pop("call", None), str) or name not in calls:
            raise InvalidRequest(f"admin is {brief(given)}: its call must be {', '.join(calls)}")
        kind, run = calls[name]
        options = parse_fields(kind, fields, f"{name} field")
        with self._lock, _refusing():
            run(options)
            state = {"is_paused": self._is_paused, "is_sleeping": self._is_asleep}
            logger.info("admin call %s is done; the weights are %r", name, self._version)
            return as_output({"success": True, "weight_version": self._version, **state})

    def update_weights(self, source: object, version: object) -> str:
        """For this process alone, since `source` may hold tensors. Returns the version."""
        options = parse_fields(NewVersion, {"weight_version": version}, "argument")
        with self._lock, _refusing():
            self._update(source, options)
            return self._version

    def _load_lora(self, options: LoadLora) -> None:
        registry, name, room = self._build.adapters, options.lora_name, self._build.info.adapters
        weights = self._runner("adapters").weights
        if registry.own or not room or not room.per_pass:
            raise InvalidRequest(
                "the model has no room for adapters; start its base with the settings max_loras "
                "and max_lora_rank, or with lora_modules"
            )
        if name in registry.named and not options.load_inplace:
            raise InvalidRequest(
                f"the adapter {brief(name)} is loaded; send load_inplace to replace it"
            )
        adapter = read_adapter(Checkpoint.open(options.lora_path))
        self._worker.run_alone(lambda: check_adapter(adapter, weights))
        registry.named = registry.named | {name: adapter}

    def _unload_lora(self, options: UnloadLora) -> None:
        registry = self._build.adapters
        registry.choose(options.lora_name)
        registry.named = {k: v for k, v in registry.named.items() if k != options.lora_name}

    def _update(self, source: object, options: NewVersion) -> None:
        runner = self._runner("new weights")
        weights, is_folder = runner.weights, isinstance(source, str | os.PathLike)
        try:
            update = (
                FolderUpdate(Checkpoint.open(str(source))) if is_folder else TensorUpdate(source)
            )
            self._worker.run_alone(lambda: update.check(weights))
        except (ValueError, StartupError) as error:
            raise InvalidRequest(
                f"the update is refused, and nothing has changed: {error}"
            ) from None

        if not self._is_asleep:  # or a batch's lines could be taken now, and wait for the update
            self._build.identity.note_update()
        with self._stopped("abort" if options.abort_all_requests else "wait") as kept:
            if kept:
                raise InvalidRequest(
                    f"{kept} requests were kept for the old weights; wake up first"
                )
            self._build.identity.note_update()
            self._clear_caches()
            self._worker.run_alone(runner.wake_weights)
            self._torn |= (names := set(update.targets.values()))
            self._worker.run_alone(lambda: update.apply(weights, runner.load_weight))
            synchronize(runner.device)
            self._torn -= names
            self._updates += 1
            self._version = options.weight_version or str(self._updates)
            self._pauser.set_weight_version(self._version)

    def _pause(self, options: Pause) -> None:
        with self._stopped(options.mode):
            self._is_paused = True
            if options.clear_cache:
                self._clear_caches()

    def _resume(self, _: Fields) -> None:
        self._is_paused = False
        self._go_on()

    def _reset_cache(self, _: ResetCache) -> None:
        with self._stopped("keep"):
            self._clear_caches()

    def _sleep(self, options: Sleep) -> None:
        runner = self._runner("call to sleep")
        with self._stopped(options.mode):
            self._clear_caches()
            self._is_asleep = True
            self._worker.run_alone(self._worker.executor.drop_graphs)
            self._worker.run_alone(runner.sleep)

    def _wake_up(self, options: WakeUp) -> None:
        runner = self._runner("call to wake up")
        if options.tags and "kv_cache" not in options.tags:
            self._worker.run_alone(runner.wake_weights)
            return
        self._worker.run_alone(runner.wake)
        self._is_asleep = False
        self._go_on()

    @contextmanager
    def _stopped(self, mode: PauseMode) -> Iterator[int]:
        """No pass runs inside it. It gives the number of requests that have been kept."""
        try:
            done = self._pauser.pause("keep" if self._is_asleep and mode == "wait" else mode)
            ends: list[futures.Future[Any]] = [done, self._scheduler.ended]
            if done not in futures.wait(ends, return_when=futures.FIRST_COMPLETED).done:
                raise Unavailable("shutting_down", "the engine stopped before the call was done")
            yield done.result()
        finally:
            self._go_on()

    def _go_on(self) -> None:
        """As far as the model's state allows."""
        reason = "the model is asleep; wake it up" if self._is_asleep else None
        if self._torn:
            reason = "an update failed midway and left the weights mixed; send it again"
        self._pauser.refuse_new(reason)
        if not reason and not self._is_paused:
            self._pauser.resume()

    def _clear_caches(self) -> None:
        self._pauser.clear_cache()
        self._build.forget_images()

    def _runner(self, what: str) -> TorchRunner:
        if not isinstance(runner := self._worker.runner, TorchRunner):
            raise InvalidRequest(f"the sglang worker takes no {what}; use the torch worker")
        return runner


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise InvalidRequest(str(error)) from None
    except Exception as error:
        if isinstance(error, EngineDown):
            raise Unavailable("engine_down", str(error)) from None
        if isinstance(error, RequestError) or not is_out_of_memory(error):
            raise
        raise Unavailable("paused", "memory is short; free some, and call again") from None
