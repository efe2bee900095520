#!/usr/bin/env bash
# Runs the GPU tests and benchmarks with the `python` on the path, and writes the tables to $1 (gpu-results.md).
set -euo pipefail
results=$(realpath -m "${1:-gpu-results.md}")
cd "$(dirname "$0")/.."

if python -c "import pytest" 2>/dev/null; then
  python -m pytest -q tests/*/test_gpu.py
else
  echo "pytest is not installed, so only the benchmarks run." >&2
fi
{
  python -m scripts.benchmark_ops --device cuda
  echo
  python -m scripts.benchmark_step
} | tee "$results"
