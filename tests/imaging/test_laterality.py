"""Tests of the division of a lung mask into left and right."""

from pneumetry.imaging.laterality import split_lung_sides


def test_split_lung_sides_separates_touching_lungs(phantom):
    lungs = phantom.lungs.axial
    joined_mask = lungs > 0
    joined_mask[35:45, 30:33, 55:90] = True
    sides = split_lung_sides(joined_mask, phantom.scan.axial, phantom.scan.grid.axial_spacing_mm)
    assert ((sides > 0) == joined_mask).all()
    assert (sides[lungs > 0] == lungs[lungs > 0]).mean() > 0.999
