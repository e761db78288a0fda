#!/usr/bin/env bash
# Every GPU test that this machine allows. The argument is a Python that has nybble and the test packages.
set -euo pipefail
pytest=("$1" -m pytest -q -n auto -m "not slow")
export OMP_WAIT_POLICY=passive

# A Clang that knows AMD's chips. Without one, that test is skipped.
clang=$PWD/build/clang
if [[ -z ${HIP_COMPILER:-} ]] && conda=$(command -v micromamba || command -v mamba || command -v conda); then
  [[ -x $clang/bin/clang++ ]] || "$conda" create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$clang" 'clangxx>=20' lld >/dev/null
  export HIP_COMPILER=$clang/bin/clang++
fi

# The tests that choose their own GPU, users' kernels among them. AMD's compiler then takes the kernels that they built.
"${pytest[@]}" tests/python -m "gpu and not slow" -k "not for_amd"
"${pytest[@]}" tests/python/test_cuda_toolchain.py -k for_amd
if "$1" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  "${pytest[@]}" tests/python --device cuda
else
  "${pytest[@]}" tests/python --device sm_90
  # AMD's 64 lanes.
  EMULATED_WARP=64 NYBBLE_CACHE_DIR=$PWD/build/cache-64-lanes "${pytest[@]}" -m "not thorough" \
    tests/python/test_cuda_{kernels,gemm}.py -k sm_90
fi
