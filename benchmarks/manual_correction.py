"""Erase the aorta and the liver's dome from the lungs that release 0.3.0 found in a severe case.

python benchmarks/manual_correction.py RESULT [-o CORRECTED]

RESULT is from `pneumetry analyze radiopaedia_74867.nii.gz` of release 0.3.0, and is not modified.
The loops are ellipses. They are scored against the model-labelled polygons of
`scripts/outlines.toml`, in the slices that those cover.

Target: ten gestures or fewer.
"""

import argparse
import runpy
import shutil
import tempfile
from pathlib import Path

import numpy as np

from pneumetry import load_result
from pneumetry.editing import gestures
from pneumetry.editing.brush_tools import BrushSettings
from pneumetry.editing.document import ResultDocument

#: Each ellipse's slice, centre row and column, and vertical and horizontal radii, in pixels.
ELLIPSES = {
    "Aorta": ((12, 150, 152, 13, 14), (26, 152, 156, 14, 14), (40, 154, 156, 14, 14)),
    "Dome": ((23, 109, 55, 23, 20), (31, 111, 56, 23, 19), (38, 117, 58, 14, 14)),
}
#: The code of the lung that includes each structure.
LUNG_CODES = {"Aorta": 1, "Dome": 2}
VERTEX_COUNT = 40


def make_ellipse_path(slice_index, row, column, row_radius, column_radius):
    """Return the vertices of an ellipse in an axial slice."""
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT)
    rows = row + row_radius * np.sin(angles)
    columns = column + column_radius * np.cos(angles)
    return np.c_[np.full(VERTEX_COUNT, slice_index), rows, columns]


def erase_structures(label_volume):
    """Erase the ellipses of each structure and interpolate them. Return the count of gestures."""
    eraser = BrushSettings("right", is_eraser=True)
    gesture_count = 0
    for ellipses in ELLIPSES.values():
        for ellipse in ellipses:
            path = make_ellipse_path(*ellipse)
            label_volume.extend_stroke(gestures.compute_polygon_edit(label_volume, eraser, 0, path))
            gesture_count += label_volume.commit_stroke()
        label_volume.extend_stroke(gestures.compute_interpolation_edit(label_volume))
        gesture_count += label_volume.commit_stroke()
    return gesture_count


def print_report(before, after):
    """Print the lung volume inside and beside each outline, in the results `before` and `after`."""
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/outline-cases"))
    outlines = script["OUTLINES_BY_CASE"]["radiopaedia_74867"]
    before_mask = before.lungs.axial > 0
    after_mask = after.lungs.axial > 0

    def compute_volume_ml(mask):
        return np.count_nonzero(mask) * before.lungs.grid.voxel_ml

    for (name, lung_code), outline in zip(LUNG_CODES.items(), outlines, strict=True):
        outline_mask = script["rasterize_outline"](outline, before_mask.shape)
        is_outlined_slice = outline_mask.any(axis=(1, 2), keepdims=True)
        adjacent_mask = is_outlined_slice & ~outline_mask & (before.lungs.axial == lung_code)
        print(
            f"{name}: {compute_volume_ml(outline_mask & before_mask):.1f} mL in the lungs, "
            f"then {compute_volume_ml(outline_mask & after_mask):.1f}; "
            f"{compute_volume_ml(adjacent_mask & ~after_mask):.1f} mL cut beside it"
        )
    before_ml, after_ml = (result.measurements.both.consolidation_ml for result in (before, after))
    print(f"Consolidation: {before_ml:.0f} mL, then {after_ml:.0f}")


def main():
    """Correct a copy of the result on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.output or Path(temporary_directory, "corrected")
        document = ResultDocument(shutil.copytree(options.result, output_directory))
        before = document.compute_result()
        print(f"Gestures: {erase_structures(document.label_volume)}")
        document.save_edits()
        print_report(before, load_result(document.directory))


if __name__ == "__main__":
    main()
