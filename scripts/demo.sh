#!/usr/bin/env bash
# Sets up .venv if needed, then trains and scores on the built-in heart phantom.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh

run="runs/demo-$(date +%Y%m%d-%H%M%S)"
.venv/bin/convformer train --output_dir "$run"
.venv/bin/convformer evaluate --model "$run" --output_dir "$run/evaluation"
echo "The bundle is $PWD/$run, and its scores are in $run/evaluation."
