"""The continual-learning methods, each of which can be switched on or off. docs/methods.md describes them."""

from dataclasses import dataclass
from enum import Enum


class Mode(str, Enum):
    instant = "instant"
    quick = "quick"
    branch = "branch"
    full = "full"


class Method(str, Enum):
    pseudo_labels = "pseudo-labels"
    top_ten = "top-ten"  # CL-DETR's soft pseudo-labels instead of thresholded ones
    replay = "replay"
    manifold = "manifold"  # FAS's exemplar selection instead of a random one
    replay_stage = "replay-stage"
    prior_queries = "prior-queries"
    anchor_distillation = "anchor-distillation"
    hierarchy = "hierarchy"
    hard_negatives = "hard-negatives"


Methods = frozenset[Method]


@dataclass(frozen=True)
class Hyperparameters:
    hierarchy_weight: float = 0.02
    distillation_weight: float = 1.0
    learning_rate_factor: float = 1.0  # multiplies the preset's rates after the first phase


_BRANCH_METHODS = frozenset({Method.pseudo_labels, Method.replay, Method.hard_negatives})
# docs/methods.md has the measurements. Prior-injected queries are a property of the model from its first phase on.
_FULL_METHODS = _BRANCH_METHODS | {Method.replay_stage, Method.manifold, Method.anchor_distillation}
DEFAULT_METHODS = dict.fromkeys(Mode, _BRANCH_METHODS) | {Mode.full: _FULL_METHODS}
