"""Fits one class on its token pool, and packs the model with a weighted subset of the pool."""

from typing import NamedTuple

import numpy as np

from rtiod.continual.objects.sampling import TokenPool
from rtiod_runtime.inference.general_network import COCO_CLASSIFIERS, EMBEDDING_WIDTH, decode_boxes
from rtiod_runtime.inference.object_payload import MAX_PAYLOAD_BYTES, OUTPUT_WIDTH, ZERO_MLP, Mlp, ObjectPayload
from rtiod_runtime.inference.regression import compute_sigmoid, fit_box_weights, fit_score_weights
from rtiod_runtime.inference.token_samples import (
    DELTA_COLUMNS,
    INPUT_WIDTH,
    OBJECTNESS_COLUMN,
    SAMPLE_DTYPE,
    encode_samples,
    load_background_bank,
    load_background_inputs,
)

_PRIOR_LOGIT, _PRIOR_OBJECTNESS_WEIGHT = -5.0, 0.5
_MAX_BACKGROUND_LOGIT = -3.0  # of a COCO class's own classifier; bank samples above it may show that class
_MIN_BOXES_FOR_MLP = 8
_HIDDEN_WIDTH, _POSITIVE_BATCH, _NEGATIVE_BATCH = 64, 128, 256
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 2e-3, 1.0, 0.3
_STEP_RANGE = (200, 1200)
_MAX_EXAMPLE_DESCRIPTORS = 24
_MAX_SAMPLE_WEIGHT = 4.0


class Positives(NamedTuple):
    inputs: np.ndarray  # [P, INPUT_WIDTH]
    residuals: np.ndarray  # [P, 4]

    def compute_iou(self, predicted: np.ndarray) -> np.ndarray:
        """Return the IoU [P] of each object with its token's box, corrected by the `predicted` residuals [P, 4]."""
        deltas, anchor = self.inputs[:, DELTA_COLUMNS], np.array([(0, 0, 1)], np.float32)
        a, b = decode_boxes(deltas + self.residuals, anchor), decode_boxes(deltas + predicted, anchor)
        intersections = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(1)
        return intersections / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - intersections)


def fit_payload(
    pool: TokenPool, box_count: int, coco_row: int | None = None, step_count: int | None = None
) -> ObjectPayload:
    """Fit a linear model, and with enough boxes a hidden layer too. The fit starts from COCO's class `coco_row`."""
    positives = Positives(np.concatenate(pool.positives), np.concatenate(pool.residuals))
    prior, background = _build_prior(coco_row), load_background_inputs()
    if coco_row is not None:
        background = background[background @ prior < _MAX_BACKGROUND_LOGIT]
    inputs, count = np.concatenate((positives.inputs, *pool.negatives, background)), len(positives.inputs)
    weights = np.ones(len(inputs), np.float32)
    box_weights = fit_box_weights(*positives, weights[:count])
    targets = np.pad(positives.compute_iou(positives.inputs @ box_weights), (0, len(inputs) - count))
    score_weights = prior + fit_score_weights(inputs, targets, weights, inputs @ prior)
    mlp = ZERO_MLP._replace(skip=np.column_stack((box_weights, score_weights)))
    negatives, scores = inputs[count:], compute_sigmoid(inputs[count:] @ score_weights)
    if box_count >= _MIN_BOXES_FOR_MLP:
        step_count = step_count or int(np.clip(4 * box_count, *_STEP_RANGE))
        mlp = _train_hidden_layer(mlp.skip, positives, negatives, scores, step_count)

    examples = np.concatenate(pool.descriptors)[:_MAX_EXAMPLE_DESCRIPTORS]
    payload = ObjectPayload(np.zeros(0, SAMPLE_DTYPE), box_count, mlp, examples)
    capacity = (MAX_PAYLOAD_BYTES - len(payload.to_bytes()) - 64) // SAMPLE_DTYPE.itemsize  # the header grows too
    indices, samples = select_samples(positives.inputs, np.ones(count), capacity // 2)
    samples["target"], samples["residual"] = targets[indices].clip(1e-3), positives.residuals[indices]
    own = slice(len(negatives) - len(background))
    negative_samples = select_samples(negatives[own], scores[own], min(capacity - len(samples), 4 * count))[1]
    return payload._replace(samples=np.concatenate((samples, negative_samples)))


def select_samples(inputs: np.ndarray, importance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw at most `count` of `inputs` by systematic importance sampling. Return their indices, and them as samples."""
    cumulative = np.cumsum(importance + 1e-9, dtype=float)
    spacing = cumulative[-1:].sum() / count
    indices = np.unique(np.searchsorted(cumulative, (np.arange(count) + 0.5) * spacing))[: len(inputs)]
    samples = encode_samples(inputs[indices])
    samples["weight"] = (spacing / (importance[indices] + 1e-9)).clip(1, _MAX_SAMPLE_WEIGHT)
    return indices, samples


def _build_prior(coco_row: int | None) -> np.ndarray:
    """Return the score weights [INPUT_WIDTH] towards which the fit is regularized."""
    prior = np.zeros(INPUT_WIDTH, np.float32)
    if coco_row is None:
        prior[OBJECTNESS_COLUMN], prior[-1] = _PRIOR_OBJECTNESS_WEIGHT, _PRIOR_LOGIT
    else:
        bank, classifiers = load_background_bank(), COCO_CLASSIFIERS
        weight, bias = classifiers["tokens.weight"][coco_row], classifiers["tokens.bias"][coco_row]
        prior[:EMBEDDING_WIDTH], prior[-1] = np.linalg.solve(bank.whitening, weight), bias + bank.mean @ weight
    return prior


def _train_hidden_layer(
    skip: np.ndarray, positives: Positives, negatives: np.ndarray, negative_scores: np.ndarray, step_count: int
) -> Mlp:
    """Train a hidden layer beside the fixed `skip` with AdamW: Huber loss on boxes, and IoU as the score's target."""
    rng, batch_size = np.random.default_rng(0), _POSITIVE_BATCH + _NEGATIVE_BATCH
    hidden = rng.standard_normal((INPUT_WIDTH, _HIDDEN_WIDTH), np.float32) / INPUT_WIDTH**0.5
    output = np.zeros((_HIDDEN_WIDTH, OUTPUT_WIDTH), np.float32)
    moments = [np.zeros((2, *each.shape), np.float32) for each in (hidden, output)]
    importance = np.sqrt(negative_scores, dtype=float) + 0.01
    negative_batches = rng.choice(len(negatives), (step_count, _NEGATIVE_BATCH), p=importance / importance.sum())
    masks = np.ones((8 * batch_size, INPUT_WIDTH), np.float32)
    masks[:, :EMBEDDING_WIDTH] = (rng.random((len(masks), EMBEDDING_WIDTH)) > _DROPOUT) / (1 - _DROPOUT)
    for step, negative_indices in enumerate(negative_batches):
        indices, start = rng.integers(len(positives.inputs), size=_POSITIVE_BATCH), rng.integers(7 * batch_size)
        batch = Positives(positives.inputs[indices], positives.residuals[indices])
        inputs = np.concatenate((batch.inputs, negatives[negative_indices])) * masks[start : start + batch_size]
        activations = np.maximum(inputs @ hidden, 0)
        outputs = activations @ output + inputs @ skip
        errors, predicted = np.zeros_like(outputs), outputs[:_POSITIVE_BATCH, :4]
        errors[:, 4] = compute_sigmoid(outputs[:, 4])
        errors[:_POSITIVE_BATCH, 4] -= batch.compute_iou(predicted)
        errors[:_POSITIVE_BATCH, :4] = (4 * (predicted - batch.residuals)).clip(-1, 1)
        gradients = inputs.T @ (errors @ output.T * (activations > 0)), activations.T @ errors
        rate = _LEARNING_RATE * min(1, (step + 1) / 20) * (1 - step / step_count)
        for parameter, gradient, (mean, square) in zip((hidden, output), gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            parameter -= rate * (mean / (np.sqrt(square / (1 - 0.99 ** (step + 1))) + 1e-6) + _WEIGHT_DECAY * parameter)
    return Mlp(hidden, output, skip)
