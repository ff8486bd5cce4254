"""Time every feature through each interface: python benchmarks/speed [SCAN...] [--only SUITE...]

Inputs of other sizes are resampled from the first scan, or from the phantom if none is given.
This runs on Linux, and needs the `test` extra, DCMTK and itk-elastix.
Each suite's description gives its targets.
"""

import argparse
import tempfile
import time
from pathlib import Path

from harness import BenchmarkHarness
from suites import BENCHMARK_SUITES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name}: {suite.__doc__}" for name, suite in BENCHMARK_SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scans", nargs="*", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_SUITES, default=BENCHMARK_SUITES)
    parser.add_argument("--earlier", metavar="SRC", help="also time this earlier release's src")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        harness = BenchmarkHarness(options.scans, Path(directory), options.earlier)
        harness.time_single_analysis(harness.scans[0])  # This fills the file and bytecode caches.
        for name in options.only:
            print(f"\n{name}: {BENCHMARK_SUITES[name].__doc__}", flush=True)
            start_s = time.monotonic()
            BENCHMARK_SUITES[name](harness)
            print(f"  This suite took {time.monotonic() - start_s:.0f} s.", flush=True)


main()
