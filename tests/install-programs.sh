#!/usr/bin/env bash
# The tests run deploy/haproxy.cfg and deploy/monitoring/ for real, make certificates, and open the page.
set -euo pipefail
PATH=$PATH:/usr/sbin
missing=()
for program in haproxy prometheus openssl chromium; do
  command -v "$program" >/dev/null || missing+=("$program")
done
((${#missing[@]})) || exit 0
if ! command -v apt-get >/dev/null; then
  echo "The tests need ${missing[*]}. Install that and try again." >&2
  exit 1
fi
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
