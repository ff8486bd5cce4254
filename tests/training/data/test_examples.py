from pneumetry.imaging.structures import CONSOLIDATION
from pneumetry.io.reference_masks import ReferenceMasks
from pneumetry.training.data.examples import LUNG_UNKNOWN_CHANNEL, build_training_example


def test_build_training_example_never_labels_unannotated_consolidation_as_chest_wall(
    phantom, tiny_spec
):
    no_masks = ReferenceMasks(None, None, False)
    example = build_training_example(phantom.scan, no_masks, tiny_spec, None)
    is_lung_or_unknown = (example.side_labels > 0) | (example.labels[:, LUNG_UNKNOWN_CHANNEL] > 0)
    assert is_lung_or_unknown[phantom.lesions.axial == CONSOLIDATION.code].mean() > 0.98
