#!/usr/bin/env bash
# The tests run deploy/haproxy.cfg for real.
set -euo pipefail
PATH=$PATH:/usr/sbin
command -v haproxy >/dev/null && exit 0
if ! command -v apt-get >/dev/null; then
  echo "The tests need haproxy 2.6 or later. Install it and try again." >&2
  exit 1
fi
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq haproxy
