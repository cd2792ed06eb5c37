#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, outside the checkout, and runs the quickstart on each.
# Usage: check_install.sh [VENV]. The environment takes several GB; name one to keep it between runs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=$(realpath -m "${1:-$work/venv}")

python3 -m venv "$venv"
cd "$work"
"$venv/bin/pip" install --quiet --no-deps mosaicml==0.32.1
"$venv/bin/pip" wheel --quiet --no-deps --wheel-dir wheels "git+file://$root"
for source in wheels/*.whl "git+file://$root"; do
    "$venv/bin/pip" uninstall --quiet --yes composer-fx
    "$venv/bin/pip" install --quiet "$source"
    "$venv/bin/composer-fx" train quickstart
done
