#!/usr/bin/env bash
# Sets up .venv if needed, then runs the linter, the type checker and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh "[dev]"
# An independent reader of RTSTRUCT. Its own requirements would bring an OpenCV that needs a screen's libraries,
# and it lies apart because it installs a package named `tests`.
[ -d .venv/rt-utils ] || .venv/bin/python -m pip install --quiet --no-deps --target .venv/rt-utils rt-utils
scripts/monailabel.sh --install

.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
