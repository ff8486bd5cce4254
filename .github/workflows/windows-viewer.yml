# Untried: this workflow has not run yet.
name: Windows viewer

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: windows-latest
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[viewer]" pyinstaller
      - run: pyinstaller packaging/viewer.spec
      - name: Analyse the phantom in the built program
        run: |
          pneumetry demo -o demo
          dist/pneumetry-viewer/pneumetry-viewer.exe demo/private/scan.nii.gz --screenshot window.png
          test -s window.png
      - uses: actions/upload-artifact@v4
        with:
          name: pneumetry-viewer-windows
          path: dist/pneumetry-viewer
