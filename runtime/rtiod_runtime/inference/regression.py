"""Penalized linear models on classifier inputs. Both problems are strictly convex and use no random numbers."""

import numpy as np

from rtiod_runtime.inference.token_samples import DELTA_COLUMNS, INPUT_WIDTH, OBJECTNESS_COLUMN

_SCORE_PENALTY, _BOX_PENALTY = 120.0, 1000.0
_BOX_PENALTY_PER_SAMPLE = 0.3
_MAX_NEWTON_STEPS, _TOLERANCE = 10, 0.5  # in units of the summed loss
_MIN_CURVATURE = 2e-3  # samples below it are left out of the Hessian, though not of the gradient


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def fit_box_weights(inputs: np.ndarray, residuals: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Return the ridge regression weights [INPUT_WIDTH, 4] that predict `residuals` [N, 4]."""
    penalties = np.full(INPUT_WIDTH, _BOX_PENALTY + _BOX_PENALTY_PER_SAMPLE * sample_weights.sum(), np.float32)
    # These let the fit replace the network's box altogether, as the part of an object requires.
    penalties[DELTA_COLUMNS] = penalties[-1] = penalties[0] / 100
    weighted = inputs.T * sample_weights
    return np.linalg.solve(weighted @ inputs + np.diag(penalties), weighted @ residuals)


def fit_score_weights(
    inputs: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the logistic regression weights [INPUT_WIDTH] to add to the logits `offsets` [N], by Newton's method."""
    penalties = np.full(INPUT_WIDTH, _SCORE_PENALTY, np.float32)
    penalties[OBJECTNESS_COLUMN], penalties[-1] = _SCORE_PENALTY / 10, 0.1
    weights, logits = np.zeros(INPUT_WIDTH, np.float32), offsets

    def compute_loss(candidate: tuple[np.ndarray, np.ndarray]) -> float:
        weights, logits = candidate
        losses = np.maximum(logits, 0) + np.log1p(np.exp(-abs(logits))) - targets * logits
        return float(sample_weights @ losses + penalties @ weights**2 / 2)

    for _ in range(_MAX_NEWTON_STEPS):
        scores = compute_sigmoid(logits)
        gradient = (sample_weights * (scores - targets)) @ inputs + penalties * weights
        curvatures = sample_weights * scores * (1 - scores)
        is_active = (curvatures > _MIN_CURVATURE) | (targets > 0.1)
        scaled = inputs[is_active] * np.sqrt(curvatures[is_active, None])
        step = np.linalg.solve(scaled.T @ scaled + np.diag(penalties), gradient)
        logit_step = inputs @ step
        candidates = [(weights - size * step, logits - size * logit_step) for size in (1.5, 1, 0.5, 0.2, 0.05, 0.01)]
        weights, logits = min(candidates, key=compute_loss)
        if gradient @ step < _TOLERANCE:
            break
    return weights
