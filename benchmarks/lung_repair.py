"""Remove a sphere of 15 mm radius from the posterior wall of each lung, and repair the defect.

python benchmarks/lung_repair.py SCAN...

Targets: 70% of the defect restored, and under 3% of the lung volume added elsewhere.
"""

import argparse
from pathlib import Path

import numpy as np

import pneumetry

DEFECT_RADIUS_MM = 15


def select_posterior_defect(lungs, side):
    lung = lungs.axial == side
    slice_index = int(np.median(np.nonzero(lung)[0]))
    rows, columns = np.nonzero(lung[slice_index])
    center = (slice_index, rows.max(), columns[rows == rows.max()].mean())
    axes = zip(
        np.indices(lung.shape, sparse=True), center, lungs.grid.axial_spacing_mm, strict=True
    )
    squared_mm2 = sum(((index - origin) * mm) ** 2 for index, origin, mm in axes)
    return lung & (squared_mm2 <= DEFECT_RADIUS_MM**2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+")
    for path in parser.parse_args().scans:
        lungs = pneumetry.analyze(path).lungs
        defects = [select_posterior_defect(lungs, side) for side in (1, 2)]
        damaged = pneumetry.LabelMap(lungs.axial * ~(defects[0] | defects[1]), lungs.grid)
        repaired = pneumetry.repair_lungs(damaged).axial > 0
        added_fraction = np.sum(repaired & (lungs.axial == 0)) / np.count_nonzero(lungs.axial)
        restored = " and ".join(f"{repaired[defect].mean():.0%}" for defect in defects)
        print(f"{Path(path).name}: {restored} restored, {added_fraction:.2%} added", flush=True)


if __name__ == "__main__":
    main()
