name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    # Debian, whose Chromium is a plain package.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: apt-get update -qq && apt-get install -y -qq python3-venv
      - run: rustup component add rustfmt clippy
      - run: .ci/run

  # These platforms get the commands that need no GPU.
  portable:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup default 1.95 && rustup component add clippy
      - run: cargo clippy --locked --package busway-cli --package busway-py -- --deny warnings
      - run: cargo test --locked --package busway-analysis --package busway-data --package busway-import
      - run: cargo install --locked --path crates/busway-cli --root target/installed
      - run: python packaging/smoke_test.py "$GITHUB_WORKSPACE/target/installed/bin/busway"
      - run: python -m pip install .
      - run: python packaging/smoke_test.py busway python
