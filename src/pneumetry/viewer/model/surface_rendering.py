"""Rendering the findings inside translucent lungs as shaded points, which requires no GPU.

The labels are resampled to cubic cells, and one cell is one pixel of the image.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from pneumetry.imaging.grid import Spacing, compute_bounding_box
from pneumetry.imaging.joint_labels import JointLabelEncoding
from pneumetry.imaging.structures import LUNGS
from pneumetry.reporting.images import parse_hex_as_bgr

_CELL_MM = 2.0
_PADDING_CELLS = 3
_IMAGE_MARGIN_PX = 4
#: The Gaussian that smooths a mask before its gradient gives the normals.
_NORMAL_SIGMA_CELLS = 1.2
_NORMAL_KERNEL_RADIUS_SIGMAS = 2.5
_NORMAL_EPSILON = 1e-6

_AMBIENT_LIGHT = 0.3
_DIFFUSE_LIGHT = 0.7
#: Towards the light, which is above and to the left of the camera.
_LIGHT_DIRECTION = np.array((-0.3, -0.4, -0.87), "f")
#: Each point covers four pixels, so that a surface has no holes.
_SPLAT_KERNEL = np.ones((2, 2), np.uint8)

_LUNG_BGR = np.array((235, 200, 160), "f")
_LUNG_BLUR_SIGMA_PX = 0.8
_MAX_LUNG_OPACITY = 0.6
#: The number of points per pixel at which the lung has 63% of its maximum opacity.
_LUNG_SATURATION_DENSITY = 9
_LUNG_OPACITY_FACTOR_OVER_FINDINGS = 0.25


def build_view_rotation_matrix(yaw: float, pitch: float) -> np.ndarray:
    """Return the rotation from (superior, posterior, left) to the screen's (right, down, depth).

    The angles are in radians. If both are 0, the view is anterior.
    """
    cos_yaw, cos_pitch = np.cos((yaw, pitch))
    sin_yaw, sin_pitch = np.sin((yaw, pitch))
    yaw_matrix = np.array([[0, -sin_yaw, cos_yaw], [-1, 0, 0], [0, cos_yaw, sin_yaw]])
    pitch_matrix = np.array([[1, 0, 0], [0, cos_pitch, -sin_pitch], [0, sin_pitch, cos_pitch]])
    return (pitch_matrix @ yaw_matrix).astype("f")


@dataclass(frozen=True)
class _PointSurface:
    """The boundary cells of a mask, with their outward normals and joint labels."""

    #: In cells, relative to the centre of the volume.
    points: np.ndarray
    normals: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray, labels: np.ndarray) -> _PointSurface:
        """Return the surface of `mask`, which must not touch the edge of its array."""
        from scipy import ndimage

        indices = np.nonzero(mask & ~ndimage.binary_erosion(mask))
        smoothed = ndimage.gaussian_filter(
            mask.astype("f"), _NORMAL_SIGMA_CELLS, truncate=_NORMAL_KERNEL_RADIUS_SIGMAS
        )
        points = np.transpose(indices)
        differences = [
            smoothed[tuple((points - step).T)] - smoothed[tuple((points + step).T)]
            for step in np.eye(3, dtype=int)
        ]
        normals = np.stack(differences, axis=1)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + _NORMAL_EPSILON
        return cls((points - np.divide(mask.shape, 2)).astype("f"), normals, labels[indices])


class SurfaceRenderer:
    """Extracts the surfaces of joint `labels` once, and renders them from any direction."""

    def __init__(
        self, labels: np.ndarray, encoding: JointLabelEncoding, spacing_mm: Spacing
    ) -> None:
        self._bgr_by_label = _build_finding_color_table(encoding)
        cell_labels = _resample_to_cells(labels, spacing_mm)
        lung_mask = encoding.code_tables[LUNGS.name][cell_labels] > 0
        finding_mask = (self._bgr_by_label.sum(axis=1) > 0)[cell_labels]
        self._lungs = _PointSurface.from_mask(lung_mask, cell_labels)
        self._findings = _PointSurface.from_mask(finding_mask, cell_labels)
        radii = np.linalg.norm(np.r_[self._lungs.points, self._findings.points], axis=1)
        self._size_px = 2 * (int(radii.max(initial=1)) + _IMAGE_MARGIN_PX)

    def render_image(self, rotation: np.ndarray) -> np.ndarray:
        """Return a square BGR image, for a `rotation` from `build_view_rotation_matrix`."""
        pixels, finding_mask = self._render_findings(rotation)
        attenuation = np.where(finding_mask, _LUNG_OPACITY_FACTOR_OVER_FINDINGS, 1)
        opacity = (self._compute_lung_opacity(rotation) * attenuation)[:, None]
        blended = pixels + opacity * (_LUNG_BGR - pixels)
        return blended.astype(np.uint8).reshape(self._size_px, self._size_px, 3)

    def _project_points(self, surface: _PointSurface, rotation: np.ndarray) -> np.ndarray:
        return surface.points @ rotation.T + self._size_px / 2

    def _render_findings(self, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flattened BGR pixels, and the mask of those that show a finding."""
        size = self._size_px
        positions = self._project_points(self._findings, rotation)
        normals = self._findings.normals @ rotation.T
        brightness = _AMBIENT_LIGHT + _DIFFUSE_LIGHT * (normals @ _LIGHT_DIRECTION).clip(0)
        colors = self._bgr_by_label[self._findings.labels] * brightness[:, None]

        # The points are ranked from far to near, so the highest rank in a pixel is visible.
        order = np.argsort(-positions[:, 2])
        pixel_indices = positions[order, 1].astype(int) * size + positions[order, 0].astype(int)
        ranks = np.full(size * size, -1)
        np.maximum.at(ranks, pixel_indices, np.arange(len(order)))
        ranks = cv2.dilate(ranks.reshape(size, size).astype("f"), _SPLAT_KERNEL).ravel().astype(int)
        finding_mask = ranks >= 0
        pixels = np.zeros((size * size, 3), "f")
        pixels[finding_mask] = colors[order[ranks[finding_mask]]]
        return pixels, finding_mask

    def _compute_lung_opacity(self, rotation: np.ndarray) -> np.ndarray:
        """Return each pixel's opacity, which is highest where the surface is seen edge-on."""
        size = self._size_px
        positions = self._project_points(self._lungs, rotation)
        columns, rows = positions[:, :2].astype(int).T
        x_fractions, y_fractions = (positions[:, :2] % 1).T
        density = np.zeros(size * size)
        for dx, dy in np.ndindex(2, 2):  # Each point is spread bilinearly over four pixels.
            weights = np.abs(1 - dx - x_fractions) * np.abs(1 - dy - y_fractions)
            density += np.bincount((rows + dy) * size + columns + dx, weights, size**2)
        blurred = cv2.GaussianBlur(density.reshape(size, size), (0, 0), _LUNG_BLUR_SIGMA_PX)
        return _MAX_LUNG_OPACITY * (1 - np.exp(-blurred.ravel() / _LUNG_SATURATION_DENSITY))


def _build_finding_color_table(encoding: JointLabelEncoding) -> np.ndarray:
    """Return the BGR of each joint label, which is black if it includes no finding."""
    bgr_by_label = np.zeros((encoding.label_count, 3), "f")
    for kind in encoding.kinds:
        if kind.is_finding:
            for structure in kind.structures:
                has_structure = encoding.code_tables[kind.name] == structure.code
                bgr_by_label[has_structure] = parse_hex_as_bgr(structure.color)
    return bgr_by_label


def _resample_to_cells(labels: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Sample `labels` every `_CELL_MM`, and crop them to the nonzero cells with padding."""
    slice_indices, rows, columns = (
        (np.arange(min(_CELL_MM, step_mm) / 2, size * step_mm, _CELL_MM) / step_mm).astype(int)
        for size, step_mm in zip(labels.shape, spacing_mm, strict=True)
    )
    cell_labels = np.stack([labels[index][rows][:, columns] for index in slice_indices])
    return np.pad(cell_labels[compute_bounding_box(cell_labels)], _PADDING_CELLS)
