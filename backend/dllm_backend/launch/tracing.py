"""Points Triton's tracing and our own at one collector, whichever of the two was given it."""

import argparse
import os

from dllm_client.protocol.tracing import ENDPOINT_VARIABLE

MODE, URL = "mode=opentelemetry", "opentelemetry,url="
TRITONS_DEFAULT_URL = "http://localhost:4318/v1/traces"


def share_collector(triton_arguments: list[str]) -> list[str]:
    """Sets the variable that the gateway and the models read. Returns Triton's further flags."""
    parser = argparse.ArgumentParser("tritonserver", add_help=False, allow_abbrev=False)
    parser.add_argument("--trace-config", action="append", default=[])
    given = parser.parse_known_args(triton_arguments)[0].trace_config
    if MODE in given:
        urls = [own.removeprefix(URL) for own in given if own.startswith(URL)]
        url = urls[-1] if urls else TRITONS_DEFAULT_URL
        os.environ.setdefault(ENDPOINT_VARIABLE, url if "://" in url else f"http://{url}")
    if not (url := os.environ.get(ENDPOINT_VARIABLE, "")):
        return []
    # At a rate of 0, Triton traces only the requests that come with a traceparent.
    wanted = [MODE, URL + url, "level=TIMESTAMPS", "rate=0"]
    taken = {own.partition("=")[0] for own in given}
    return [f"--trace-config={own}" for own in wanted if own.partition("=")[0] not in taken]
