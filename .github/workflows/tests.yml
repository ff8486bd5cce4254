# Untried: this workflow has not run yet, and neither have the tests on Windows or macOS.
name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y libegl1 libxkbcommon0 dcmtk poppler-utils
      - run: scripts/test --all
        env:
          PYTHON: python
      - if: runner.os == 'Linux'
        run: scripts/check-install && scripts/check-dependencies
