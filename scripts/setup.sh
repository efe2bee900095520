#!/usr/bin/env bash
# Creates .venv if needed and installs the project into it, with the extras named in $1, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=".venv/installed${1:+-dev}"
if ! cmp -s pyproject.toml "$stamp" && ! cmp -s pyproject.toml .venv/installed-dev; then
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
  # The tested version. Install another into .venv first to use that one.
  .venv/bin/python -c "import torch" 2>/dev/null || .venv/bin/python -m pip install --quiet torch==2.13.0
  .venv/bin/python -m pip install --quiet --editable ".${1:-}"
  cp pyproject.toml "$stamp"
fi
