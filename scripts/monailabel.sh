#!/usr/bin/env bash
# Installs MONAI Label into .venv/monailabel if needed, then serves a model: see --help. With --install, only installs.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
env="$root/.venv/monailabel"
parts="$root/scripts/monailabel"
"$root/scripts/setup.sh"

packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }
recipe() { cat "$0" "$parts/requirements.txt"; }

if ! recipe | cmp -s - "$env/installed"; then
  echo "Installing MONAI Label into $env" >&2
  "$root/.venv/bin/python" -m venv --clear --without-pip "$env"
  # Its own packages come first, then the project's, so that there is one torch, and last the stand-in for torchvision.
  # As site folders, whose own .pth files count: from Python 3.12, that of setuptools is what provides distutils.
  for folder in "$(packages "$root/.venv")" "$root" "$parts"; do
    "$root/.venv/bin/python" -c "import sys; print(f'import site; site.addsitedir({sys.argv[1]!a})')" "$folder"
  done >"$(packages "$env")/project.pth"
  install=("$env/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts --disable-pip-version-check)
  "${install[@]}" --requirement "$parts/requirements.txt"
  # Their own requirements would bring another torch, numpy 1, and a pydicom that they cannot import.
  "${install[@]}" --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
  recipe >"$env/installed"
fi

[ "${1:-}" = --install ] || PATH="$env/bin:$root/.venv/bin:$PATH" exec python -m monai_convformer.label.serve "$@"
