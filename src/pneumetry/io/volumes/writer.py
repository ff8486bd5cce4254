"""Writing of a volume on a scan's grid, as gzipped NIfTI."""

from pathlib import Path

import numpy as np
from isal import igzip

from pneumetry.imaging.metadata import MM_PER_UNIT
from pneumetry.imaging.volumes import Scan


def write_nifti(path: Path, array: np.ndarray, scan: Scan) -> None:
    """Write the native `array` with a new header, which takes only the geometry from `scan`."""
    import nibabel

    unit = scan.acquisition.file_unit
    to_unit = np.diag([1 / MM_PER_UNIT[unit]] * 3 + [1])
    header = nibabel.Nifti1Header()
    header.set_data_shape(scan.acquisition.file_shape or array.shape)
    header.set_data_dtype(array.dtype)
    # ITK uses the qform if the sform is sheared, so the qform must be ITK's grid for the scan.
    header.set_qform(to_unit @ scan.qform_grid.affine, "scanner")
    header.set_sform(to_unit @ scan.grid.affine, scan.acquisition.file_sform_code)
    header.set_xyzt_units(unit)
    header.set_data_offset(header.single_vox_offset)
    # Without a file name or a timestamp in the gzip header, equal volumes give equal files.
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream,
    ):
        header.write_to(stream)
        for plane in array.T:
            stream.write(np.ascontiguousarray(plane).data)
