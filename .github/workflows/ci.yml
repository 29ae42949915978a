name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # These runners have a virtual Apple GPU: it shows whether kernels are right, not how fast.
  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - id: install
        run: pip install -e ".[dev]"
      - name: Neither torch nor Triton was installed
        run: python -c "from importlib.util import find_spec as f; assert not (f('torch') or f('triton'))"
      - run: python -m pytest -n 0
      - name: Every shipped kernel and every specimen, through Apple's compiler
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python -m autoresearch doctor backend=metal_mlx
