"""Measurements. Each module runs as `python -m benchmarks.NAME` from the checkout."""

import os

for _library in ("OMP", "OPENBLAS", "MKL", "RAYON", "NUMBA"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
