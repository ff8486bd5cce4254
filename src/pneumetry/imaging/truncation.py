"""The test for lungs that extend beyond the edge of a scan."""

import numpy as np
from numpy.typing import ArrayLike

#: The value of `measure_truncation` from which a scan does not contain whole lungs.
SEVERE_TRUNCATION_FRACTION = 0.3


def measure_truncation(section_areas: ArrayLike) -> float:
    """Return the larger lung section at the two edges of a scan, as a fraction of the largest.

    `section_areas` are the areas of lung, in any unit, in parallel planes from one edge of the
    scan to the opposite edge. The result is 0 if both edges are clear or there is no lung.
    """
    areas = np.asarray(section_areas, float)
    return float(max(areas[0], areas[-1]) / areas.max()) if areas.any() else 0.0
