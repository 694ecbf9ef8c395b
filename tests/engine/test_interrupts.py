"""Ctrl-C at each point of a call where Python can deliver it."""

import itertools
import sys
import threading

from dllm_backend import Settings, load
from dllm_backend.engine.engine import Engine
from support.engine import ask
from support.server import eventually


def is_interrupted(call, point):
    """Python runs a signal's handler as a function starts, and after a call into C."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


def test_an_interrupted_call_leaves_no_lock_held_and_no_request_running():
    worker, build = load(Settings(max_total_tokens=4096, kernels="untuned"))
    engine, done = Engine.local(worker), []
    endless = ask("x", stream=True, max_tokens=400, ignore_eos=True)
    outcomes = engine.scheduler.stats.outcomes

    def interrupt_everywhere():
        for point in itertools.count():
            requests = [build.build(endless) for _ in range(2)]
            messages = engine.messages(requests)
            was_interrupted = is_interrupted(messages.__next__, point)
            messages.close()
            engine.answer([build.build(ask("x", max_tokens=1))])
            eventually(lambda: not engine.router.listeners)
            assert not engine.scheduler.requests, point
            if not was_interrupted:
                break
        engine.close()
        done.append(point)

    engine.start()
    # A lock that was left held would hang this thread, and with it the whole run.
    (thread := threading.Thread(target=interrupt_everywhere, daemon=True)).start()
    thread.join(60)
    assert done and done[0] > 10
    assert outcomes["cancelled"] > 10
