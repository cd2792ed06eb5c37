#!/usr/bin/env bash
# Trains a tiny MPT with a real LLM Foundry, which has to find the algorithms by their entry points.
# Usage: check_foundry.sh [VENV]. The environment takes several GB; name one to keep it between runs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=$(realpath -m "${1:-$work/venv}")

"${PINNED_PYTHON:-python3.12}" -m venv "$venv"  # LLM Foundry holds torch at Composer's pin
# LLM Foundry imports pkg_resources, which later releases of setuptools lack.
"$venv/bin/pip" install --quiet --no-compile llm-foundry==0.22.0 "setuptools<81" --editable "$root"
cd "$work"
"$venv/bin/python" "$root/examples/foundry/prepare.py"
GLOO_SOCKET_IFNAME=lo "$venv/bin/composer" -n 1 --master_addr 127.0.0.1 -c \
    "$venv/bin/llmfoundry" train "$root/examples/foundry/mpt.yaml" 2>&1 | tee log.txt

"$venv/bin/python" - <<'PYTHON'
import re
from pathlib import Path

import torch

log = Path("log.txt").read_text()
before, after = map(float, re.findall(r"metrics/eval/LanguageCrossEntropy: ([\d.]+)", log))
assert after < before - 1, (before, after)
saved = dict(torch.load("checkpoints/latest-rank0.pt", weights_only=False)["state"]["algorithms"])
assert {"FuseParallelLinears", "StochasticResidual", "AwareSubstitution"} <= saved.keys(), saved.keys()
print(f"LLM Foundry trained with all three transforms: loss {before} -> {after}")
PYTHON
