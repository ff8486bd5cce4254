"""Write a scan at another size. An empty SCAN selects the phantom.

python make_input.py SCAN OUTPUT.dicom|OUTPUT.nii[.gz] SLICE_COUNT PIXEL_COUNT
"""

import sys
from pathlib import Path

import numpy as np

import pneumetry
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.resampling import compute_resized_slice
from pneumetry.synthesis.phantom import make_phantom

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from file_helpers import make_slice_datasets, write_dicom_datasets, write_nifti_array


def write_resampled_scan(scan, output_path, slice_count, pixel_count):
    hu = scan.axial if slice_count > 1 else scan.axial[len(scan.axial) // 2][None]
    shape = (slice_count, pixel_count, pixel_count)
    grid = Grid.from_axial(shape, tuple(np.multiply(hu.shape, scan.grid.axial_spacing_mm) / shape))
    axial = np.empty(shape, np.int16)
    for index in range(slice_count):
        axial[index] = compute_resized_slice(hu, index, shape)
    native = grid.to_native_view(axial)
    if output_path.suffix == ".dicom":
        write_dicom_datasets(output_path, make_slice_datasets(pneumetry.Scan(native, grid.affine)))
    else:
        # Converters store the first axis reversed. That is the worst case: reading needs a copy.
        write_nifti_array(output_path, native[::-1], grid.affine @ np.diag([-1, 1, 1, 1]))


if __name__ == "__main__":
    source = pneumetry.read_scan(sys.argv[1]) if sys.argv[1] else make_phantom().scan
    write_resampled_scan(source, Path(sys.argv[2]), *map(int, sys.argv[3:]))
