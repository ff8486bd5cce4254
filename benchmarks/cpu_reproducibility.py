"""Analyze each scan natively, and on an emulated processor without AVX-512, bf16 or VNNI.

python benchmarks/cpu_reproducibility.py SCAN...

This needs qemu-x86_64. Target: involvement within 0.1 point.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def measure_involvement(scan_path, *command_prefix):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "pneumetry", "analyze", scan_path, "-o", directory]
        subprocess.run([*command_prefix, *command], check=True, capture_output=True)
        stored = json.loads(Path(directory, "result.json").read_bytes())
    return stored["measurements"]["both"]["lesion_percent"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+")
    for path in parser.parse_args().scans:
        native = measure_involvement(path)
        emulated = measure_involvement(path, "qemu-x86_64", "-cpu", "Haswell")
        print(f"{Path(path).name}: {native:.4f}% natively, {emulated:.4f}% on Haswell", flush=True)


if __name__ == "__main__":
    main()
