"""The combinations of methods that a protocol compares."""

from rtiod.continual.methods import DEFAULT_METHODS, Method, Methods, Mode

JOINT = "joint"  # the upper bound: one phase with all classes

# FAS and Hier-DETR both extend CL-DETR, so they share its pseudo-labels and its replay stage.
_CL_DETR = frozenset({Method.pseudo_labels, Method.top_ten, Method.replay_stage})
_FAS = _CL_DETR | {Method.prior_queries, Method.anchor_distillation, Method.manifold}
_PSEUDO_LABELS = frozenset({Method.pseudo_labels})

RECIPES: dict[str, Methods] = {
    JOINT: frozenset(),
    "fine-tuning": frozenset(),
    "cl-detr": _CL_DETR,
    "fas": _FAS,
    "hier-detr": _CL_DETR | {Method.hierarchy},
    "fas+hierarchy": _FAS | {Method.hierarchy},
    "fas-without-prior-queries": _FAS - {Method.prior_queries},
    "fas-without-distillation": _FAS - {Method.anchor_distillation},
    "fas-without-manifold": _FAS - {Method.manifold},
    # FAS's Table 4 adds one method in each row.
    "pseudo-labels": _PSEUDO_LABELS,
    "prior-queries": _PSEUDO_LABELS | {Method.prior_queries},
    "anchor-distillation": _PSEUDO_LABELS | {Method.prior_queries, Method.anchor_distillation},
    "replay": _PSEUDO_LABELS | {Method.replay},
    "cl-detr+replay": _CL_DETR | {Method.replay},
    "cl-detr+distillation": _CL_DETR | {Method.anchor_distillation},
    "full": DEFAULT_METHODS[Mode.full],
    "full-without-replay-stage": DEFAULT_METHODS[Mode.full] - {Method.replay_stage},
}
MAIN_RECIPES = (JOINT, "fine-tuning", "cl-detr", "fas", "hier-detr")
