"""Runs a Ray data set, with an engine in each actor."""

import asyncio
import json
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from dllm_backend.engine.llm import LocalClient, read_settings
from dllm_backend.settings import Settings, with_whole_paths
from dllm_client.commands.batch.results import Record, answer_fields, embedding_fields
from dllm_client.commands.batch.tasks import PARAMETERS_KEY, Keys, Options, Task
from dllm_client.protocol.errors import DllmError, code_of
from dllm_client.protocol.requests import Inputs, as_python
from dllm_client.protocol.results import Completion, join

# Each is a quarter of what an engine keeps in flight, so it stays full while one of them ends.
BATCHES_AT_ONCE = 4
BLOCKS_PER_TASK = 16
# Every block has them all, so that the blocks can be joined.
COLUMNS = {
    "text": pa.string(),
    "finish_reason": pa.string(),
    "num_input_tokens": pa.int64(),
    "num_output_tokens": pa.int64(),
    "reasoning": pa.string(),
    "embeddings": pa.list_(pa.list_(pa.float32())),
    "error": pa.string(),
}
JSON_COLUMNS = "tool_calls", "samples", "prompt_logprobs"


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str] | None = None,
    replicas: int = 1,
    parameters: Mapping[str, Any] | None = None,
    *,
    ray_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Dataset:
    """Rows are read as the JSON lines of a batch file, and come back with their results.

    `parameters` apply to every row. `ray_options` are each actor's, such as `num_gpus`.
    """
    parsed = with_whole_paths(read_settings(model, settings))
    if replicas < 1:
        raise ValueError(f"replicas is {replicas}: it must be at least 1")
    pool = ActorPoolStrategy(
        size=replicas,
        max_tasks_in_flight_per_actor=BATCHES_AT_ONCE,
        max_concurrent_calls_per_actor=BATCHES_AT_ONCE,
        enable_true_multi_threading=True,
    )
    rows = -(-2 * parsed.max_running_requests // BATCHES_AT_ONCE)
    # A block is one call to one actor. Small ones are joined first, since Ray starts tasks slowly.
    # The odd share of a core keeps Ray from fusing that into the actors, with its large blocks.
    joined = dataset.map_batches(
        lambda own: own, batch_size=BLOCKS_PER_TASK * rows, batch_format="pyarrow", num_cpus=0.01
    )
    return joined.repartition(target_num_rows_per_block=rows).map_batches(
        Replica,
        batch_size=rows,
        fn_constructor_args=(parsed, as_python(dict(parameters or {}))),
        batch_format="pyarrow",
        compute=pool,
        **_resources(parsed, replicas) | dict(ray_options or {}),
    )


def _resources(settings: Settings, replicas: int) -> dict[str, Any]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node.get("GPU") for node in nodes)
    if settings.device.startswith("cuda") or (settings.device == "auto" and has_gpus):
        return {"num_gpus": settings.tensor_parallel_size}
    # An actor gets a thread for each of its cores. One core is left, or nothing could be read.
    cores = [int(node.get("CPU", 0)) for node in nodes]
    shares = range(1, (sum(cores) - 1) // replicas + 1)
    fitting = (share for share in shares if sum(own // share for own in cores) >= replicas)
    return {"num_cpus": max(fitting, default=0)}


class Replica:
    def __init__(self, settings: Settings, parameters: dict[str, Any]) -> None:
        self._client = LocalClient(settings)
        self._options = Options(lambda text: [{"role": "user", "content": text}], parameters)
        self._keys = Keys(self._client.describe()["parameters"])

    def __call__(self, batch: pa.Table) -> pa.Table:
        async def answer_all() -> list[Record]:
            return await asyncio.gather(*map(self._answer, batch.to_pylist()))

        records = asyncio.run(answer_all())
        columns = {k: pa.array([own.get(k) for own in records], COLUMNS[k]) for k in COLUMNS}
        for name in JSON_COLUMNS:
            values = [json.dumps(own[name]) if name in own else None for own in records]
            columns[name] = pa.array(values, pa.string())
        names = [f"input_{name}" if name in columns else name for name in batch.column_names]
        return pa.table([*batch.columns, *columns.values()], [*names, *columns])

    async def _answer(self, row: dict[str, Any]) -> Record:
        task, fields = Task(), _present(row)
        if isinstance(fields.get(PARAMETERS_KEY), dict):
            fields[PARAMETERS_KEY] = _present(fields[PARAMETERS_KEY])
        try:
            task.read_fields(fields, self._options, self._keys, is_table=False)
            answer = await self._send(task.inputs(self._options.parameters, {}))
        except DllmError as error:
            if code_of(error) == "engine_down":
                os._exit(1)  # Ray then starts another actor, and gives it this one's batches
            return {"error": str(error)}
        return embedding_fields(answer) if task.embeds else answer_fields(answer)

    async def _send(self, inputs: Inputs) -> Completion:
        return join([chunk async for chunk in self._client.send_async(inputs)])


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every row the keys that any has."""
    return {key: value for key, value in fields.items() if value is not None}
