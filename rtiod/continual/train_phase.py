"""One phase of gradient training. Each method is a batch transform, an extra loss or a sampling pool."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from rtiod.continual.methods import Hyperparameters, Method, Methods
from rtiod.continual.methods.fas import AnchorDistillation
from rtiod.continual.methods.hard_negatives import MINING_PROGRESS, HardNegatives
from rtiod.continual.methods.hier_detr import HierarchyLoss
from rtiod.continual.methods.imprinting import imprint_classifier
from rtiod.continual.methods.pseudo_labels import PseudoLabeler
from rtiod.continual.student import Student
from rtiod.data.dataset import LabelledImage, sample_evenly
from rtiod.data.mosaic import ObjectPool
from rtiod.training.auto_config import create_sampler
from rtiod.training.checkpoint import Checkpointer
from rtiod.training.clock import Clock
from rtiod.training.hardware import Hardware, detect_hardware
from rtiod.training.initialization import initialize_backbone
from rtiod.training.loop import Budget
from rtiod.training.trainer import Trainer
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import Preprocessing

# FAS, Appendix A.3: the replay stage is 20 of 70 epochs, at 0.3 of the learning rate, with 10% of the new data.
_REPLAY_STAGE_FRACTION, _REPLAY_STAGE_RATE, _REPLAY_STAGE_DATA_FRACTION = 20 / 70, 0.3, 0.1
_MIN_REPLAY_STAGE_IMAGES = 200
# Sampling weights, relative to that of the taught classes.
_MAX_OLD_WEIGHT = 1.5
_MAX_BALANCED_OLD_WEIGHT = 10
_UNSERVED_WEIGHT = 0.3


@dataclass(frozen=True)
class PhaseConfig:
    preprocessing: Preprocessing
    methods: Methods
    budget: Budget
    seed: int = 0
    clock: Clock = time.monotonic
    flip: bool = False
    batch_size: int | None = None  # None chooses by the hardware
    compile: bool = False
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    hardware: Hardware = field(default_factory=detect_hardware)
    checkpointer: Checkpointer | None = None  # only for a phase without a replay stage or hard-negative mining


def train_phase(
    student: Student,
    images: Sequence[LabelledImage],
    exemplars: Sequence[LabelledImage],
    config: PhaseConfig,
    after_step: Callable[[], None] | None = None,
) -> int:
    """Train `student.model` in place on new `images` and replayed `exemplars`, and return the number of steps.

    Labels are indices into `student.classes`.
    """
    model, started = student.model, config.clock()
    if Method.prior_queries in config.methods and not model.newest_head.decoder.selector.uses_prototypes:
        raise RtiodError(
            "prior-queries needs prototypes from the first phase, and this model has none; "
            "leave that method out, or start from `rtiod train --prior-queries`"
        )
    images, exemplars = student.relabel(images), student.relabel(exemplars)
    if student.teacher and not model.branch:
        imprint_classifier(model.to(config.hardware.device), student.teacher.classes, images, config.preprocessing)
    negatives = HardNegatives(images, exemplars)
    has_replay_stage = Method.replay_stage in config.methods and bool(exemplars)

    def run_stage(pools: list[ObjectPool], budget: Budget, rate_factor: float, seed: int) -> int:
        sampler = create_sampler(
            [*pools, negatives.create_pool()], model.config, config.preprocessing, config.hardware, config.flip
        )
        saved = config.checkpointer.read(config.hardware) if config.checkpointer else None
        if student.teacher is None and saved is None and config.hardware.rank == 0:
            initialize_backbone(model, sampler, seed)
        rate_factor *= config.hyperparameters.learning_rate_factor if student.teacher else 1
        trainer = Trainer(
            model,
            {module: rate * rate_factor for module, rate in _get_learning_rates(student).items()},
            sampler,
            config.hardware,
            seed,
            transforms=build_transforms(student, config.methods),
            extra_losses=build_losses(student, config.methods, config.hyperparameters),
            clock=config.clock,
            batch_size=config.batch_size,
        )
        if config.compile:
            trainer.compile()
        if student.teacher:  # the teacher's statistics describe the old classes, which few images now show
            trainer.freeze_norms_from = 0
            trainer.elapsed = min(config.clock() - started, budget.seconds / 2)
        if config.checkpointer:
            config.checkpointer.run(trainer, budget, saved)
        for until in MINING_PROGRESS if Method.hard_negatives in config.methods else ():
            trainer.run(budget, after_step, until)
            mining_started = config.clock()
            negatives.mine(student, config.preprocessing, budget, config.clock)
            sampler.set_pools([*pools, negatives.create_pool()])
            trainer.elapsed += config.clock() - mining_started
        trainer.run(budget, after_step)
        trainer.finish()
        return trainer.step

    pools = build_pools(student, images, exemplars if Method.replay in config.methods else [], balanced=False)
    steps = run_stage(pools, config.budget.scale(1 - _REPLAY_STAGE_FRACTION * has_replay_stage), 1, config.seed)
    if has_replay_stage:
        subset = sample_evenly(images, max(_MIN_REPLAY_STAGE_IMAGES, round(_REPLAY_STAGE_DATA_FRACTION * len(images))))
        pools, started = build_pools(student, subset, exemplars, balanced=True), config.clock()
        steps += run_stage(pools, config.budget.scale(_REPLAY_STAGE_FRACTION), _REPLAY_STAGE_RATE, config.seed + steps)
    return steps


def build_transforms(student: Student, methods: Methods) -> list[nn.Module]:
    if student.teacher is None or not methods & {Method.pseudo_labels, Method.anchor_distillation}:
        return []
    if Method.pseudo_labels not in methods:
        return [student.teacher]
    labeler = PseudoLabeler(student.teacher.classes, student.labelled_outputs, Method.top_ten in methods)
    return [student.teacher, labeler]


def build_losses(student: Student, methods: Methods, hyperparameters: Hyperparameters) -> list[nn.Module]:
    head, losses = student.model.newest_head, list[nn.Module]()
    if Method.hierarchy in methods and head.classes > 1:
        losses.append(HierarchyLoss(student.list_output_classes(), student.model, hyperparameters.hierarchy_weight))
    if Method.anchor_distillation in methods and student.teacher:
        losses.append(AnchorDistillation(head.decoder, hyperparameters.distillation_weight))
    return losses


def build_pools(
    student: Student, images: Sequence[LabelledImage], exemplars: Sequence[LabelledImage], balanced: bool
) -> list[ObjectPool]:
    """Return pools of the taught, the old and the unserved outputs. `balanced` weights all classes alike."""
    combined, taught = [*images, *exemplars], student.taught_outputs
    old = student.served_outputs - taught
    unserved = set(range(student.model.newest_head.classes)) - student.served_outputs  # negatives for a branch
    ratio = len(old) / len(taught)
    old_weight = min(ratio, _MAX_BALANCED_OLD_WEIGHT) if balanced else min(ratio / 2, _MAX_OLD_WEIGHT)
    return [
        ObjectPool(combined, 1, taught),
        ObjectPool(combined, old_weight, old),
        ObjectPool(combined, _UNSERVED_WEIGHT, unserved),
    ]


def _get_learning_rates(student: Student) -> dict[nn.Module, float]:
    model, preset = student.model, student.model.preset
    if model.branch:
        return {model.branch: preset.branch_learning_rate}
    return model.get_learning_rates(preset.update_learning_rates if student.teacher else preset.base_learning_rates)
