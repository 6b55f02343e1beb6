"""Combines the payloads of one taught class into its classifier."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.arrays import single_threaded_blas
from rtiod_runtime.inference.object_payload import NO_DESCRIPTORS, ZERO_MLP, Mlp, ObjectPayload
from rtiod_runtime.inference.regression import compute_sigmoid, fit_box_weights, fit_score_weights
from rtiod_runtime.inference.token_samples import decode_samples, load_background_inputs

_MAX_BACKGROUND_LOGIT = -1.0  # a bank sample above it probably shows the class, since the bank has no labels
_SETTLED_BOX_COUNT = 60  # from here on, an update's own fit needs no correction
# Calibration of small sets, in logits. An example's own hardest negatives lie on its object, where NMS removes them.
_MAX_OFFSET, _OFFSET_DECAY_BOX_COUNT = 3.5, 10
_MAX_OWN_LOGIT, _MAX_BANK_LOGIT = 1.5, -1.6


class ObjectClassifier(NamedTuple):
    mlp: Mlp  # all zeros for a class that has only false alarms
    examples: np.ndarray  # [E, D] descriptors; kept only if there are false alarms
    false_alarms: np.ndarray  # [F, D] descriptors


@single_threaded_blas
def fit_classifier(payloads: Sequence[ObjectPayload]) -> ObjectClassifier:
    """Average the models of `payloads` by their box counts, then refit the linear part on all of their samples.

    A single payload's model is not refitted, so its scores are the same on every machine.
    """
    false_alarms = np.concatenate([each.false_alarms for each in payloads])
    examples = np.concatenate([each.examples for each in payloads]) if len(false_alarms) else NO_DESCRIPTORS
    if not (box_count := sum(each.box_count for each in payloads)):
        return ObjectClassifier(ZERO_MLP, examples, false_alarms)
    mlp = Mlp(
        np.hstack([each.mlp.hidden for each in payloads]),
        np.vstack([each.mlp.output * (each.box_count / box_count) for each in payloads]),
        np.sum([each.mlp.skip * (each.box_count / box_count) for each in payloads], 0),
    )
    if len(payloads) > 1:
        mlp = mlp._replace(skip=mlp.skip + _fit_correction(mlp, payloads))
    if box_count < _SETTLED_BOX_COUNT:
        mlp.skip[-1, 4] += _compute_logit_offset(mlp, np.concatenate([each.samples for each in payloads]), box_count)
    return ObjectClassifier(mlp, examples, false_alarms)


def _fit_correction(mlp: Mlp, payloads: Sequence[ObjectPayload]) -> np.ndarray:
    """Return the linear weights [INPUT_WIDTH, 5] that correct `mlp` on the payloads' samples and the background bank.

    A large update's samples are a small part of its data, so refitting their labels would lose accuracy. They hold
    `mlp`'s outputs in place instead, as does the bank.
    """
    samples, background = np.concatenate([each.samples for each in payloads]), load_background_inputs()
    inputs, count = np.concatenate((decode_samples(samples), background)), len(samples)
    outputs = mlp.predict(inputs)
    fractions = np.array([min(1, each.box_count / _SETTLED_BOX_COUNT) for each in payloads], np.float32)
    held = np.repeat(
        np.append(fractions, fractions.max()), [*(len(each.samples) for each in payloads), len(background)]
    )
    labels = np.pad(samples["target"].astype(np.float32), (0, len(background)))
    weights = np.concatenate((samples["weight"], outputs[count:, 4] < _MAX_BACKGROUND_LOGIT), dtype=np.float32)
    targets = held * compute_sigmoid(outputs[:, 4]) + (1 - held) * labels
    positives = np.flatnonzero(labels)
    residuals = (1 - held[positives, None]) * (samples["residual"][positives] - outputs[positives, :4])
    box_weights = fit_box_weights(inputs[positives], residuals, weights[positives])
    return np.column_stack((box_weights, fit_score_weights(inputs, targets, weights, outputs[:, 4])))


def _compute_logit_offset(mlp: Mlp, samples: np.ndarray, box_count: int) -> float:
    """Return how far to raise the logits, within limits set by the hardest negatives of `samples` and of the bank.

    The penalty keeps a class with few examples far below a score of 0.5 on anything but the examples themselves.
    """
    limits = [_MAX_OFFSET * np.exp((1 - box_count) / _OFFSET_DECAY_BOX_COUNT)]
    own = decode_samples(samples[samples["target"] == 0])
    for inputs, max_logit in ((own, _MAX_OWN_LOGIT / box_count), (load_background_inputs(), _MAX_BANK_LOGIT)):
        if len(inputs):
            limits.append(max_logit - np.sort(mlp.predict(inputs)[:, 4])[-4:].mean())
    offset = max(0, min(limits))
    return round(8 * float(offset)) / 8  # coarse, so that rounding errors do not differ between machines
