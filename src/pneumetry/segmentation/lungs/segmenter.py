"""The pipeline step that segments the lungs and the pleural spaces."""

from dataclasses import dataclass

from pneumetry.imaging.structures import LUNGS, PLEURA
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.lungs.inference import segment_chest
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.prepared_scan import PreparedScan
from pneumetry.segmentation.steps import StepContext, StepInfo, StepOutput, run_step


@dataclass(frozen=True)
class LungSegmenter:
    """Segments the lungs and, where the chest network can run, effusion and pneumothorax."""

    inputs, outputs, progress_message = (), (LUNGS, PLEURA), "Finding the lungs"

    model: Model

    @property
    def info(self) -> StepInfo:
        hashes = {
            name: sha256 for name, sha256 in self.model.hashes.items() if name in ("chest", "lungs")
        }
        if "chest" not in hashes:
            return StepInfo("lungs", "A U-Net outlines the lungs.", models=hashes)
        description = "Two U-Nets outline the lungs, effusion and pleural air."
        return StepInfo("lungs", description, models=hashes)

    def __call__(self, context: StepContext) -> StepOutput:
        scan, network = context.scan, self.model.network("lungs")
        chest = segment_chest(scan.axial, scan.grid.axial_spacing_mm, network, context.thorax)
        if chest.pleura is None:
            return StepOutput({LUNGS.name: chest.lungs})
        return StepOutput({LUNGS.name: chest.lungs, PLEURA.name: chest.pleura})


def segment_lungs(scan: Scan, model: Model) -> LabelMap:
    """Return the left and right lung of `scan`. The map is empty if no lung is in view."""
    output = run_step(LungSegmenter(model), PreparedScan(scan, model), {})
    return LabelMap(output.volumes[LUNGS.name], scan.grid)
