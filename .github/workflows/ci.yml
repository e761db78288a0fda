name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { targets: test test-without-avx2, packages: gdb libopenmpi-dev qemu-user }
          - { targets: test-aarch64, packages: g++-aarch64-linux-gnu qemu-user }
          - { targets: test-install CXX=clang++, packages: clang }
          - { targets: docs }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - if: matrix.packages
        run: sudo apt-get update && sudo apt-get install --yes ${{ matrix.packages }}
      - run: make ${{ matrix.targets }}
        env: { PIP_NO_CACHE_DIR: "1" } # a second copy of PyTorch could fill the disk

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - run: make sdist
      - uses: actions/upload-artifact@v4
        with: { name: sdist, path: dist/*.tar.gz }

  wheels:
    needs: sdist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/download-artifact@v5
        with: { name: sdist }
      - run: pipx run cibuildwheel --output-dir dist nybble-*.tar.gz
      - uses: actions/upload-artifact@v4
        with: { name: "wheels-${{ runner.arch }}", path: dist/*.whl }

  install:
    name: ${{ matrix.wheel }} on Python ${{ matrix.python }}, ${{ matrix.runner }}
    needs: wheels
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.10", wheel: cp310-cp310, options: --oldest }
          - { runner: ubuntu-24.04, python: "3.x", wheel: cp312-abi3 }
          - { runner: ubuntu-24.04-arm, python: "3.12", wheel: cp312-abi3 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: { python-version: "${{ matrix.python }}" }
      - uses: actions/download-artifact@v5
        with: { name: "wheels-${{ runner.arch }}", path: dist }
      - run: make test-install SOURCE="dist/*-${{ matrix.wheel }}-*.whl" ARGS="${{ matrix.options }}"
        env: { PIP_NO_CACHE_DIR: "1" }
