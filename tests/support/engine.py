"""The scheduler as a library, with no Triton."""

import itertools
import threading
from pathlib import Path

from dllm_backend import DllmScheduler, IncomingMessage, Settings, load


def unsaid_by(model):
    """The settings that a checkpoint needs because a test's folder has no telling name."""
    config = Path(str(model), "config.json")
    is_a2d = config.exists() and '"A2D' in config.read_text() and "mdlm" not in config.parent.name
    return {"family": "a2d-bd3lm"} if is_a2d else {}


class Engine:
    def __init__(self, model=None, prepare=None, fallbacks=0, **settings):
        self._fallbacks = fallbacks  # right answers alone would not show that a kernel is wrong
        # Untuned, or which kernels a test covers would depend on this machine's timings.
        defaults = {"max_total_tokens": 4096, "kernels": "untuned"}
        defaults |= unsaid_by(model)
        settings = Settings(model=model and str(model), **defaults | settings)
        self.worker, self.build = load(settings)
        if prepare:
            prepare(self)
        self.scheduler = DllmScheduler(
            self.worker, request_builder=self.build, result_adapter=lambda x: x, settings=settings
        )
        self.stats = self.scheduler.stats
        self.log = []  # every outgoing message, in order
        self._ids = itertools.count()
        self._thread = threading.Thread(target=self.scheduler.start, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.scheduler.stop()
        self._thread.join(30)
        assert not self._thread.is_alive()
        assert self.worker.kernel_fallbacks == self._fallbacks

    def submit(self, requests):
        """They arrive together: the scheduler sees all or none."""
        messages = [IncomingMessage(f"r{next(self._ids)}", "new_request", r) for r in requests]
        list(map(self.scheduler.inbox.put, messages))  # all in C, so no other thread runs meanwhile
        return [message.request_id for message in messages]

    def wait(self, ids):
        """The data of each request's last message."""
        ends = {m.request_id: m.data for m in self.log if m.type != "stream"}
        while not ends.keys() >= set(ids):
            self.log.append(message := self.scheduler.outbox.get(timeout=60))
            if message.type != "stream":
                assert message.request_id not in ends
                ends[message.request_id] = message.data
        return [ends[request_id] for request_id in ids]

    def run(self, requests):
        return self.wait(self.submit(requests))

    def one(self, prompt, **parameters):
        (output,) = self.run([ask(prompt, **parameters)])
        if isinstance(output, Exception):
            raise output
        return output

    def tokens(self, requests):
        """Each request's first sample, joined over its messages."""
        ids = self.submit(requests)
        for output in self.wait(ids):
            assert not isinstance(output, Exception), output
        return [
            [t for m in self.log if m.request_id == i for t in m.data.samples[0].token_ids]
            for i in ids
        ]


def ask(prompt, stream=False, **parameters):
    kind = "text_input" if isinstance(prompt, str) else "input_ids"
    kind = "messages" if prompt and isinstance(prompt[0], dict) else kind
    return {kind: prompt, "stream": stream, "sampling_parameters": parameters}


def user(text):
    return [{"role": "user", "content": text}]
