"""Add severe synthetic disease to clear scans, and compare each result with what was added.

python benchmarks/severe_disease.py SCAN... [--model DIR] [--method NAME] [--only GROUP...]

The reference values use the lungs that the model segments in the unmodified scan.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import synthetic_disease as disease
from reconstructions import create_scan

import pneumetry
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.structures import EFFUSION, LEFT, PNEUMOTHORAX, RIGHT


def get_involvement(result):
    return result.measurements.both.lesion_percent


def measure_pleural_ml(result, structure):
    voxel_count = np.count_nonzero(result.maps.get("pleura", 0) == structure.code)
    return voxel_count * result.image.grid.voxel_ml


def has_warning(result, code):
    return any(warning.code == code for warning in result.warnings)


class ClearScanTrials:
    """Modifications of one clear scan. Each `measure_` method yields (metric name, value) pairs."""

    def __init__(self, scan, options):
        self.hu, self.spacing_mm, self.options = scan.axial, scan.grid.axial_spacing_mm, options
        self.baseline = self.analyze_hu(self.hu)
        self.lungs = self.baseline.lungs.axial
        self.left_lung, self.right_lung = self.lungs == LEFT, self.lungs == RIGHT
        self.right_lower_lobe = disease.select_lower_lobe(self.right_lung, self.spacing_mm)

    def analyze_hu(self, hu, spacing_mm=None):
        return pneumetry.analyze(create_scan(hu, spacing_mm or self.spacing_mm), **self.options)

    def compute_expected_involvement(self, region):
        return 100 * (region | (self.baseline.lesions.axial > 0)).sum() / (self.lungs > 0).sum()

    def compute_involvement_change(self, result):
        return get_involvement(result) - get_involvement(self.baseline)

    def measure_consolidation(self):
        posterior_third = disease.select_posterior_fraction(self.lungs > 0, self.spacing_mm, 1 / 3)
        upper_lobe = self.left_lung & ~disease.select_lower_lobe(self.left_lung, self.spacing_mm)
        for name, region, mean_hu, includes_edge in (
            ("right lung", self.right_lung, 35, False),
            ("left lung, seamless", self.left_lung, 35, True),
            ("lower lobe, seamless", self.right_lower_lobe, 35, True),
            ("upper lobe", upper_lobe, 35, False),
            ("posterior third", posterior_third, 35, True),
            ("posterior third", posterior_third, 10, False),
        ):
            hu = disease.fill_region(self.hu, region, mean_hu, includes_pleural_edge=includes_edge)
            result = self.analyze_hu(hu)
            error = get_involvement(result) - self.compute_expected_involvement(region)
            yield f"{name} at {mean_hu} HU: error, points", error
            yield "solid lung: effusion, mL", measure_pleural_ml(result, EFFUSION)
            yield "solid lung: orientation_mismatch", has_warning(result, "orientation_mismatch")

    def measure_ground_glass(self):
        for name, region in (
            ("both lungs", self.lungs > 0),
            ("one lung", self.right_lung),
            ("one lobe", self.right_lower_lobe),
        ):
            for increase_hu in (100, 200, 300):
                result = self.analyze_hu(disease.add_ground_glass(self.hu, region, increase_hu))
                ratio = get_involvement(result) / self.compute_expected_involvement(region)
                yield f"+{increase_hu} HU, {name}: % of expected", 100 * ratio

    def measure_pneumothorax(self):
        for air_ml in (600, 1200):
            for name, simulate in (
                ("anterior", disease.simulate_anterior_pneumothorax),
                ("circumferential", disease.simulate_circumferential_pneumothorax),
            ):
                hu, air = simulate(self.hu, self.right_lung, self.spacing_mm, air_ml)
                result = self.analyze_hu(hu)
                expected_ml, title = (
                    air.sum() * np.prod(self.spacing_mm) / 1000,
                    f"{air_ml} mL {name}",
                )
                yield (
                    f"{title}: % found",
                    100 * measure_pleural_ml(result, PNEUMOTHORAX) / expected_ml,
                )
                yield f"{title}: change, points", self.compute_involvement_change(result)

    def measure_pneumonectomy(self):
        for side, lung, mean_hu in (("left", self.left_lung, 10), ("right", self.right_lung, 15)):
            hu = disease.fill_region(self.hu, lung, mean_hu, includes_pleural_edge=side == "left")
            result = self.analyze_hu(hu)
            lung_ml = getattr(result.measurements, side).volume_ml
            yield f"pneumonectomy at {mean_hu} HU: lung, mL", lung_ml
            yield "pneumonectomy: one_lung", has_warning(result, "one_lung")

    def measure_orientation(self):
        # Each transform is paired with its inverse.
        transforms = {
            f"{90 * turns} degrees": (
                lambda array, turns=turns: np.rot90(array, turns, (1, 2)),
                lambda array, turns=turns: np.rot90(array, -turns, (1, 2)),
            )
            for turns in (1, 2, 3)
        }
        for name, axes in (("reversed", 0), ("reversed and mirrored", (0, 2))):
            transforms[name] = (lambda array, axes=axes: np.flip(array, axes),) * 2
        for name, (transform, invert) in transforms.items():
            result = self.analyze_hu(transform(self.hu))
            is_equal = invert(result.maps["lobes"]) == self.baseline.maps["lobes"]
            yield f"{name}: % of lung with the same lobe", 100 * is_equal[self.lungs > 0].mean()
            yield f"{name}: orientation_mismatch", has_warning(result, "orientation_mismatch")
        mirrored = self.analyze_hu(self.hu[..., ::-1])
        yield "mirrored: orientation_mismatch", has_warning(mirrored, "orientation_mismatch")

    def measure_half_size(self):
        result = self.analyze_hu(self.hu, tuple(mm / 2 for mm in self.spacing_mm))
        yield "half the size: change, points", self.compute_involvement_change(result)

    def measure_shallow_breath(self):
        for fraction in (0.7, 0.5):
            scan = disease.simulate_shallow_breath(self.hu, self.lungs, self.spacing_mm, fraction)
            change = self.compute_involvement_change(self.analyze_hu(*scan))
            yield f"{fraction:.0%} of the breath: change, points", change

    def measure_slice_spacing(self):
        slice_count = round(len(self.hu) * self.spacing_mm[0] / 5)
        hu = resize_volume(self.hu, (slice_count, *self.hu.shape[1:]))
        results = [self.analyze_hu(hu, (mm, *self.spacing_mm[1:])) for mm in (4.999, 5, 5.001)]
        yield "4.999 to 5.001 mm: spread, points", np.ptp(list(map(get_involvement, results)))
        yield "5 mm slices: change, points", self.compute_involvement_change(results[1])


TRIAL_GROUPS = {
    name.removeprefix("measure_"): method
    for name, method in vars(ClearScanTrials).items()
    if name.startswith("measure_")
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+")
    for flag in ("--model", "--lung-model", "--method"):
        parser.add_argument(flag)
    parser.add_argument("--only", nargs="+", choices=TRIAL_GROUPS, default=TRIAL_GROUPS)
    options = vars(parser.parse_args())
    paths, groups, values_by_metric = options.pop("scans"), options.pop("only"), defaultdict(list)
    for path in paths:
        trials = ClearScanTrials(pneumetry.read_scan(path), options)
        print(f"{Path(path).name}: {get_involvement(trials.baseline):.2f}% unmodified", flush=True)
        for group in groups:
            for name, value in TRIAL_GROUPS[group](trials):
                values_by_metric[name].append(float(value))
    for name, values in values_by_metric.items():
        print(f"{name:56}", *(f"{round(value, 2):g}" for value in values))


if __name__ == "__main__":
    main()
