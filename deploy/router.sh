#!/usr/bin/env bash
# Sends each conversation back to the replica that has its prefix, with the router smg.
#   pip install smg==1.13.0
#   deploy/router.sh http://replica-1:8080 http://replica-2:8080
# The replicas need --openai-port, and one --served-model-name.
set -euo pipefail
# A request follows its prefix if that is over 30% of it, unless that replica has 16 more open
# requests than another, and half as many again.
exec "${PYTHON:-python3}" -m smg.launch_router \
  --host "${ROUTER_HOST:-127.0.0.1}" --port "${ROUTER_PORT:-8080}" \
  --prometheus-host "${ROUTER_HOST:-127.0.0.1}" --prometheus-port "${ROUTER_METRICS_PORT:-29000}" \
  --policy cache_aware --cache-threshold 0.3 \
  --balance-abs-threshold 16 --balance-rel-threshold 1.5 \
  --log-level warn --worker-urls "$@"
