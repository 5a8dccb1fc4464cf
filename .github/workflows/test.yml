name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [native, landlock]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          sudo apt-get -qq update
          sudo apt-get -qq install -y libseccomp2 postgresql tmux vim-tiny
          python -m pip install ".[test,lint]"
      - name: Lint
        if: matrix.backend == 'native'
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
      # landlock is tested on the runner as it comes, which refuses them.
      - name: Allow user namespaces
        if: matrix.backend == 'native'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ringfence doctor
      - name: Test everything
        if: matrix.backend == 'native'
        run: python -m pytest -n auto --dist worksteal --backend native --ignore tests/hosts --ignore tests/examples/test_humaneval.py --ignore tests/sandbox/test_cpython.py
      - name: Test the shared cases
        if: matrix.backend == 'landlock'
        run: python -m pytest -n auto --dist worksteal --backend landlock -m shared --ignore tests/hosts --ignore tests/examples/test_humaneval.py --ignore tests/sandbox/test_cpython.py

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[test]"
      - run: ringfence doctor
      - run: ringfence verify --backend seatbelt
      - if: ${{ !cancelled() }}
        run: python -m pytest --backend seatbelt tests/portable tests/policy tests/redaction tests/gate
      # Some of these still assume Linux's programs and paths, so they inform and don't yet decide.
      - if: ${{ !cancelled() }}
        continue-on-error: true
        run: python -m pytest --backend seatbelt -m shared tests/sandbox tests/workspace --ignore tests/sandbox/test_cpython.py
      - name: Show what Seatbelt refused
        if: failure()
        run: log show --last 15m --style compact --predicate 'sender == "Sandbox"' | tail -n 300

  windows:
    runs-on: windows-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install ".[wasm]" pytest pytest-timeout
      - run: python -m pytest --noconftest tests/portable/test_windows.py
