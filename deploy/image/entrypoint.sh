#!/usr/bin/env bash
# Arguments go to `dllm-triton serve`, and those after -- to tritonserver.
set -euo pipefail

if ! command -v tritonserver >/dev/null; then
  echo "entrypoint: this image has no tritonserver on its PATH" >&2
  exit 1
fi
ours=()
while (($#)) && [[ $1 != -- ]]; do
  ours+=("$1")
  shift
done
# Inside a container, what is published is the container runtime's decision.
exec dllm-triton serve --host 0.0.0.0 "${ours[@]}" -- \
  "--http-max-input-size=${MAX_BODY_BYTES:-67108864}" "${@:2}"
