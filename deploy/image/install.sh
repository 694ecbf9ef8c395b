#!/usr/bin/env bash
# Usage: install.sh SOURCE VENV [EXTRAS]
set -euo pipefail
source_folder=$1 venv=$2 extras=${3:-}

# The image's Python may lack ensurepip, so the outer pip fills the environment.
python3 -m venv --without-pip "$venv"
pip=(python3 -m pip --python "$venv/bin/python")
"${pip[@]}" install --no-cache-dir "${source_folder}${extras:+[$extras]}"
# The image has a current tritonserver. The old one in this wheel must never be the fallback.
"${pip[@]}" uninstall --yes nvidia-pytriton
