"""The corrections for chest size, inflation and lung mass that wrap every lesion network."""

from dataclasses import dataclass, replace

import numpy as np

from pneumetry.imaging.grid import Grid
from pneumetry.imaging.structures import (
    DIFFERENCE_MAP,
    LESIONS,
    LUNGS,
    PLEURA,
    PNEUMOTHORAX,
    LayerKind,
    ScalarMapKind,
)
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.body_geometry import estimate_adult_equivalent_spacing
from pneumetry.segmentation.lesions.density_model import LungDensityModel
from pneumetry.segmentation.lesions.postprocessing import (
    CONSOLIDATION_THRESHOLD_HU,
    resample_lesion_codes,
    resample_scalar_map,
)
from pneumetry.segmentation.steps import PipelineStep, StepContext, StepInfo, StepOutput

_CHEST_WALL_HU = np.int16(0)


@dataclass(frozen=True)
class DensityCorrectedSegmenter:
    """Runs `segmenter` on the scan normalized to an adult's chest at full inspiration.

    It then adds any wide region that `segmenter` missed and that is too dense for healthy lung.
    """

    inputs = (LUNGS,)
    progress_message = "Finding lesions"

    segmenter: PipelineStep

    @property
    def outputs(self) -> tuple[LayerKind | ScalarMapKind, ...]:
        return self.segmenter.outputs

    @property
    def info(self) -> StepInfo:
        return self.segmenter.info

    def __call__(self, context: StepContext) -> StepOutput:
        scan = context.scan
        lungs = context.layers[LUNGS.name].axial
        pleura = context.layers[PLEURA.name].axial if PLEURA.name in context.layers else None
        spacing_mm = estimate_adult_equivalent_spacing(scan.axial, scan.grid.axial_spacing_mm)
        density_model = LungDensityModel.from_volumes(scan.axial, lungs, pleura, spacing_mm)

        hu = density_model.normalize_inflation(scan.axial, lungs) if density_model else scan.axial
        if pleura is not None and pleura.max() == PNEUMOTHORAX.code:
            # The networks were trained on lung next to chest wall, and misclassify lung next to
            # air as lesion.
            hu = np.where(pleura == PNEUMOTHORAX.code, _CHEST_WALL_HU, hu)
        normalized_scan = scan
        if hu is not scan.axial or spacing_mm != scan.grid.axial_spacing_mm:
            grid = Grid.from_axial(hu.shape, spacing_mm)
            normalized_scan = Scan(grid.to_native_view(hu), grid.affine)

        layers = {LUNGS.name: LabelMap(lungs, normalized_scan.grid)}
        output = self.segmenter(StepContext(normalized_scan, layers))
        return _add_missed_regions(output, density_model, scan, lungs) if density_model else output


def _add_missed_regions(
    output: StepOutput, density_model: LungDensityModel, scan: Scan, lungs: np.ndarray
) -> StepOutput:
    """Add the missed regions to the lesions, the difference map and the range of involvement."""
    lesions = output.volumes[LESIONS.name]
    missed_margin = density_model.find_missed_regions(lesions)
    if missed_margin.max() <= 0:
        return output
    box = density_model.box
    consolidation_margin = 1000 * (density_model.density - 1) - CONSOLIDATION_THRESHOLD_HU
    missed_codes = resample_lesion_codes(missed_margin, consolidation_margin, scan, box)
    missed_mask = (missed_codes > 0) & (lungs > 0)
    added_mask = missed_mask & (lesions == 0)
    volumes = output.volumes | {LESIONS.name: np.where(added_mask, missed_codes, lesions)}

    if (difference_hu := volumes.get(DIFFERENCE_MAP.name)) is not None:
        # A twin that missed a region has not reduced its density either.
        excess_density = density_model.density - density_model.compute_expected_density_map()
        excess_hu = resample_scalar_map(1000 * excess_density.clip(0), scan, box, np.int16)
        excess_hu = np.minimum(excess_hu, scan.axial.clip(max=0) + 1000)
        volumes[DIFFERENCE_MAP.name] = np.where(
            missed_mask, np.maximum(excess_hu, difference_hu), difference_hu
        )

    percent_range = output.lesion_percent_range
    if percent_range:
        min_percent, max_percent = percent_range
        added_percent = float(100 * np.count_nonzero(added_mask) / np.count_nonzero(lungs))
        percent_range = min(min_percent + added_percent, 100), min(max_percent + added_percent, 100)
    return replace(output, volumes=volumes, lesion_percent_range=percent_range)
