"""A constant-velocity Kalman filter for boxes, in 3D camera coordinates.

Under perspective a roadside object accelerates across the image, so constant velocity in pixels loses it. A box is
therefore converted to a point (x, y, depth), in units of the object's own size, where steady driving is linear.
"""

from dataclasses import dataclass

import numpy as np

_FOCAL_FRACTION = 0.8  # of the frame's longer side; it only scales the noise parameters
# Standard deviations, as (constant term, term proportional to depth). Columns are x, y and depth.
_CENTRE_NOISE = (0.06, 0.004)
_SIZE_NOISE = (0.06, 0.0006)  # as a fraction of the size
_CLIPPED_NOISE = 0.25  # added to both for a box at the frame's edge
_INITIAL_VELOCITY = np.array(((8, 3, 14), (0.35, 0.05, 0)))  # per second; yaw and pitch move distant objects most
_ACCELERATION = np.array(((2, 0.7, 4), (0.27, 0.03, 0)))  # per second squared
_MIN_DEPTH = 0.3
_MAX_SQUARED_MAHALANOBIS = 30.0
_IMAGE_PLANE = np.diag((1.0, 1.0, 0.0))


@dataclass(frozen=True)
class Measurements:
    """Boxes as 3D points with their measurement noise."""

    points: np.ndarray  # [N, 3]
    covariances: np.ndarray  # [N, 3, 3]

    @classmethod
    def from_boxes(cls, xyxy: np.ndarray, frame_size: tuple[int, int]) -> "Measurements":
        sides = np.sqrt((xyxy[:, 2:] - xyxy[:, :2]).prod(1)).clip(1)[:, None]
        offsets = (xyxy[:, :2] + xyxy[:, 2:] - frame_size) / 2
        points = np.hstack((offsets, np.full_like(sides, _get_focal_length(frame_size)))) / sides.astype(float)
        depths, clipped_noise = points[:, 2], _CLIPPED_NOISE * is_clipped(xyxy, frame_size)
        centre_noise = _CENTRE_NOISE[0] + _CENTRE_NOISE[1] * depths + clipped_noise
        # An error in a box's size moves its point along the line of sight.
        radial = points * (_SIZE_NOISE[0] + _SIZE_NOISE[1] * depths + clipped_noise)[:, None]
        return cls(points, radial[:, :, None] * radial[:, None] + centre_noise[:, None, None] ** 2 * _IMAGE_PLANE)


def is_clipped(xyxy: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return bool [N]: which boxes touch the edge of a frame of `frame_size` (width, height)."""
    return np.any((xyxy[:, :2] < 2) | (xyxy[:, 2:] > np.subtract(frame_size, 2)), axis=1)


class MotionFilter:
    """The position and velocity of every track, one row each."""

    def __init__(self) -> None:
        self._means = np.zeros((0, 6))
        self._covariances = np.zeros((0, 6, 6))

    def predict(self, seconds: float, camera_transform: np.ndarray | None, frame_size: tuple[int, int]) -> None:
        """Advance by `seconds`, then apply `camera_transform` [2, 3], the rigid motion of the image in pixels."""
        transition = np.eye(6)
        if camera_transform is not None:
            transition[:2, :3] = camera_transform / (1, 1, _get_focal_length(frame_size))
        transition[:3, 3:] = seconds * transition[:3, :3]
        self._means = self._means @ transition.T
        variances = _scale_by_depth(_ACCELERATION, self._means[:, 2]) ** 2
        integrals = np.array(((seconds**3 / 3, seconds**2 / 2), (seconds**2 / 2, seconds)))
        noise = np.einsum("ab,ni,ij->naibj", integrals, variances, np.eye(3)).reshape(-1, 6, 6)
        self._covariances = transition @ self._covariances @ transition.T + noise

    def compute_costs(self, measurements: Measurements) -> np.ndarray:
        """Return [tracks, N]: each measurement's negative log likelihood, or infinity outside the gate."""
        residuals = measurements.points - self._means[:, None, :3]
        predicted = self._covariances[:, :3, :3]
        variances = np.einsum("nii->ni", predicted)[:, None] + np.einsum("nii->ni", measurements.covariances)
        rows, columns = np.nonzero((residuals**2 < _MAX_SQUARED_MAHALANOBIS * variances).all(2))  # per-axis gate
        residuals, covariances = residuals[rows, columns], predicted[rows] + measurements.covariances[columns]
        distances = (residuals * np.linalg.solve(covariances, residuals[..., None])[..., 0]).sum(1)
        # The last term converts a density in space to one over the image, so that near and far boxes are comparable.
        gated_costs = (distances + np.log(np.linalg.det(covariances))) / 2 - 3 * np.log(measurements.points[columns, 2])
        costs = np.full(variances.shape[:2], np.inf)
        costs[rows, columns] = np.where(distances < _MAX_SQUARED_MAHALANOBIS, gated_costs, np.inf)
        return costs

    def correct(self, rows: list[int], measurements: Measurements, columns: list[int]) -> None:
        """Update each of `rows` with the measurement at the same index of `columns`."""
        covariances = self._covariances[rows]
        gains = covariances[:, :, :3] @ np.linalg.inv(covariances[:, :3, :3] + measurements.covariances[columns])
        self._means[rows] += (gains @ (measurements.points[columns] - self._means[rows, :3])[..., None])[..., 0]
        self._covariances[rows] = covariances - gains @ covariances[:, :3]

    def initialize(self, rows: list[int], measurements: Measurements, columns: list[int]) -> None:
        """Reset `rows` to their measurements, with unknown velocity. Rows past the last are appended."""
        added_count = max(0, max(rows) + 1 - len(self._means))
        self._means = np.vstack((self._means, np.zeros((added_count, 6))))
        self._covariances = np.concatenate((self._covariances, np.zeros((added_count, 6, 6))))
        self._means[rows], self._covariances[rows] = 0, 0
        self._means[rows, :3] = points = measurements.points[columns]
        self._covariances[rows, :3, :3] = measurements.covariances[columns]
        self._covariances[rows, 3:, 3:] = _scale_by_depth(_INITIAL_VELOCITY, points[:, 2])[:, None] ** 2 * np.eye(3)

    def keep_rows(self, rows: list[int]) -> None:
        self._means, self._covariances = self._means[rows], self._covariances[rows]

    def is_out_of_view(self, frame_size: tuple[int, int]) -> np.ndarray:
        """Return bool [tracks]: which predictions are more than a quarter of the frame outside it."""
        limits = 0.75 * np.divide(frame_size, _get_focal_length(frame_size))
        return np.any(np.abs(self._means[:, :2]) > limits * self._means[:, 2:3], axis=1)


def _get_focal_length(frame_size: tuple[int, int]) -> float:
    return _FOCAL_FRACTION * max(frame_size)


def _scale_by_depth(noise: np.ndarray, depths: np.ndarray) -> np.ndarray:
    return noise[0] + noise[1] * depths.clip(_MIN_DEPTH)[:, None]
