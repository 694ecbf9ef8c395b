"""The ways in which the soak calls. Each returns an outcome, in capitals if it is a failure."""

import json
import random
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import httpx

from dllm_client import AsyncClient, InvalidRequest, ServerError, Unavailable
from dllm_client.protocol.results import join
from load.soak.cases import Case, judge_numbers

BAD: list[dict[str, Any]] = [
    {"top_p": 2},
    {"regex": "("},
    {"n": 129},
    {"algorithm": "jacobi"},
    {"x": 1},
    {"diffusion_pinned": [-1] * 5000},
]
# These use load.faulty_plugin. The first three break the pass that they share with others.
FAULTS: list[dict[str, Any]] = [
    *({"algorithm": "faulty", "fault": fault} for fault in ("exception", "memory", "nan")),
    {"input_processor": "broken"},
]


@dataclass(frozen=True)
class Caller:
    client: AsyncClient
    web: httpx.AsyncClient
    gateway: str
    rng: random.Random

    async def call(self, case: Case) -> str:
        weights = {
            self._whole: 66,
            self._through_sync: 8,
            self._through_gateway: 5,
            self._leaving: 9,
            self._bad: 5,
            self._hurried: 3,
            self._embedding: 3 * bool(case.texts),
            self._faulty: 0.3,
        }
        (way,) = self.rng.choices(list(weights), list(weights.values()))
        return await way(case)

    async def _whole(self, case: Case, **more: Any) -> str:
        chunks = [c async for c in self.client.stream(case.prompt, **case.parameters | more)]
        endings = sum(chunk.stats is not None for chunk in chunks)
        return case.judge_whole(join(chunks)) if endings == 1 else "DOUBLED"

    async def _through_sync(self, case: Case) -> str:
        parameters = dict(case.parameters)
        body = {"tools": json.dumps(parameters.pop("tools"))} if "tools" in parameters else {}
        is_raw = isinstance(case.prompt, str)
        body |= (
            {"text_input": str(case.prompt)} if is_raw else {"messages": json.dumps(case.prompt)}
        )
        body["sampling_parameters"] = json.dumps(parameters)
        response = await self.web.post(
            "/v2/models/dllm_sync/generate", json=body | {"return_token_ids": True}
        )
        ids = response.raise_for_status().json()["token_ids"]
        ids = ids if isinstance(ids, list) else [ids]
        if ids == [token for sample in case.alone.samples for token in sample.token_ids]:
            return "right"
        return case.judge(ids, is_whole=True)

    async def _through_gateway(self, case: Case) -> str:
        is_raw = isinstance(case.prompt, str)
        route, key = ("completions", "prompt") if is_raw else ("chat/completions", "messages")
        body = case.parameters | {key: case.prompt, "prompt_logprobs": None}
        response = await self.web.post(f"{self.gateway}/{route}", json=body)
        choices = response.raise_for_status().json()["choices"]
        texts = [c["text"] if is_raw else c["message"]["content"] or "" for c in choices]
        return "right" if texts == [sample.text for sample in case.alone.samples] else "WRONG"

    async def _leaving(self, case: Case) -> str:
        async with aclosing(self.client.stream(case.prompt, **case.parameters)) as chunks:
            first = await anext(chunks)
        return case.judge(first.token_ids, is_whole=False).replace("right", "left")

    async def _bad(self, case: Case) -> str:
        try:
            await self._whole(case, **self.rng.choice(BAD))
        except InvalidRequest:
            return "refused"
        return "NOT REFUSED"

    async def _hurried(self, case: Case) -> str:
        try:
            return await self._whole(case, timeout_s=0.05)
        except Unavailable as error:
            return "late" if error.reason == "deadline" else "LOST"

    async def _embedding(self, case: Case) -> str:
        return judge_numbers(await self.client.embed(case.texts), case.vectors)

    async def _faulty(self, case: Case) -> str:
        try:
            # The faulty algorithm is for masks, so it can't run where a case names no algorithm.
            faults = FAULTS if "algorithm" in case.parameters else FAULTS[-1:]
            await self.client.generate("x", **self.rng.choice(faults))
        except ServerError:
            return "failed"
        return "NOT FAILED"
