"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes a real server."""

import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from dllm_client import Client
from load.server import running
from support.engine import user
from support.server import ROOT, eventually, free_ports

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
# A sample a minute for half an hour, from a server that is busy and well.
HEALTHY = {
    "dllm_kv_tokens_total": "4096x30",
    "dllm_requests_running": "5x30",
    "dllm_requests_waiting": "3 0 0 " * 10,
    "dllm_forward_passes_total": "0+600x30",
    "dllm_preemptions_total": "0+1x30",
    "dllm_kernel_fallbacks_total": "0x30",
    "dllm_requests_total/ok": "0+100x30",
    "dllm_requests_total/invalid": "0+50x30",
    "dllm_requests_total/error": "1x30",
    "dllm_requests_total/queue_full": "0+1x30",
}
FAULTS = {
    "DllmRequestsFail": {"dllm_requests_total/error": "0x27 1x3"},
    "DllmPassIsStuck": {"dllm_forward_passes_total": "0+600x20 12000x10"},
    "DllmIsGone": {"dllm_kv_tokens_total": "4096x20 stale"},
    "DllmTurnsRequestsAway": {"dllm_requests_total/queue_full": "0+5x30"},
    "DllmQueueStays": {"dllm_requests_waiting": "3x30"},
    "DllmKernelWasReplaced": {"dllm_kernel_fallbacks_total": "1x30"},
    "DllmPoolIsTooSmall": {"dllm_preemptions_total": "0+30x30"},
}


@pytest.fixture(scope="module")
def ask(server, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    targets = [{"targets": [f"127.0.0.1:{server.ports['metrics']}"]}]
    config = {
        "global": {"scrape_interval": "500ms"},
        "scrape_configs": [{"job_name": "dllm", "static_configs": targets}],
        "rule_files": [str(ALERTS)],
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    url = f"http://127.0.0.1:{port}"
    command = ["prometheus", f"--config.file={folder}/config.yaml"]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]

    def query(expression):
        reply = web.get("/api/v1/query", params={"query": expression})
        return [float(row["value"][1]) for row in reply.raise_for_status().json()["data"]["result"]]

    def has_seen_work():
        client.generate(user("spell 123456"), algorithm="fixed_steps", draft_states=3)
        return any(query("increase(dllm_drafts_accepted_total[1m] offset 1s)"))

    web = httpx.Client(base_url=url, trust_env=False, timeout=120)
    with running(command, f"{url}/-/ready"), web, Client(server.grpc) as client:
        eventually(has_seen_work, 60)
        yield query


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_panel_shows_numbers(ask, panel):
    for target in panel["targets"]:
        values = ask(target["expr"].replace("$model", "dllm").replace("$__rate_interval", "1m"))
        assert values and all(map(math.isfinite, values)), target["expr"]


@pytest.mark.parametrize("name", RULES)
def test_every_alert_reads_series_that_the_server_has(ask, name):
    assert ask(RULES[name]["expr"]) == [] or name == "DllmRequestsFail"  # other tests cause faults
    selectors = re.findall(r"dllm_\w+(?:\{.*?\})?", RULES[name]["expr"])
    assert selectors and all(map(ask, selectors))


@pytest.mark.parametrize("name", [None, *RULES])
def test_each_fault_fires_its_own_alert_and_no_other(tmp_path, name):
    series = []
    for key, values in (HEALTHY | (FAULTS[name] if name else {})).items():
        metric, _, outcome = key.partition("/")
        labels = 'instance="a",model="m"' + f',outcome="{outcome}"' * bool(outcome)
        series.append({"series": f"{metric}{{{labels}}}", "values": values})
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "29m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] if name else [],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    for command in (["check", "rules", ALERTS], ["test", "rules", tmp_path / "case.yaml"]):
        result = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
