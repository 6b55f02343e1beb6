"""One trial of the incremental protocol: a recipe learns the phases of a data set, and is scored on all classes.

Models and results are stored under names derived from their settings, so trials share first phases and a repeated
command resumes.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from filelock import FileLock
from safetensors.torch import load_file

from rtiod.continual.methods import Hyperparameters, Method, Methods
from rtiod.continual.replay.manifold import select_support_images
from rtiod.continual.student import create_first_student, create_student
from rtiod.continual.train_phase import PhaseConfig, train_phase
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.experiments.metrics import TrainingProbe, evaluate_model
from rtiod.experiments.recipes import JOINT, RECIPES
from rtiod.experiments.splits import parse_phase_sizes, split_images
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import serialize_weights
from rtiod.training.auto_config import configure_model
from rtiod.training.loop import Budget
from rtiod.training.prediction import predict_queries
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import write_atomically

MEMORY_FRACTION = 0.1  # of each phase's images, as in FAS and CL-DETR
_FIRST_PHASE_METHODS = frozenset({Method.prior_queries, Method.hierarchy})


@dataclass(frozen=True)
class Protocol:
    phases: str
    preset: str
    base_budget: Budget
    phase_budget: Budget  # of each later phase
    joint_budget: Budget
    seed: int = 0
    size: tuple[int, int] | None = None
    batch_size: int | None = None
    flip: bool = False
    compile: bool = False
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)


@dataclass(frozen=True)
class TrialResult:
    """APs after the last phase. Old classes are those of the first phase; all others are new."""

    protocol: str
    recipe: str
    seed: int
    old_ap: float
    new_ap: float
    all_ap: float
    base_ap: float | None  # of the old classes after the first phase
    class_angle: float | None
    instability: float | None  # this and `gradient_ratio` are measured during the second phase
    gradient_ratio: float | None
    validation_ap: float | None = None  # of all classes


class Trial:
    """`train` has its classes in the order of the phases, and `test` and `validation` have the same classes."""

    def __init__(
        self,
        train: Dataset,
        test: Dataset,
        protocol: Protocol,
        recipe: str,
        directory: Path,
        validation: Dataset | None = None,
    ) -> None:
        self._validation = validation
        if recipe not in RECIPES:
            raise RtiodError(f"there is no recipe {recipe!r}; choose from {', '.join(RECIPES)}")
        self._protocol, self._recipe, self._directory = protocol, recipe, directory
        self._sizes = parse_phase_sizes(protocol.phases)
        counts = test.count_boxes()
        if not any(counts[: self._sizes[0]]) or not any(counts[self._sizes[0] :]):
            raise RtiodError(f"the test images of {test.path} lack old or new classes; give --test a file with both")
        _, self._model_config, self._preprocessing = configure_model(train, protocol.preset, protocol.size)
        self._train, self._test = train.downscale_for(self._preprocessing), test.downscale_for(self._preprocessing)
        content = [array for image in (*train.images, *test.images) for array in (image.xyxy, image.labels)]
        self._data_digest = hashlib.sha256(b"".join(array.tobytes() for array in content)).hexdigest()

    def run(self, models_directory: Path | None = None) -> TrialResult:
        """First-phase and joint models of any seed are taken from `models_directory`, if given."""
        key = self._compute_key(self._protocol, sorted(RECIPES[self._recipe]), models_directory)
        path = self._directory / "trials" / f"{self._recipe}-{key}.json"
        if not path.exists():
            result = self._run_joint(models_directory) if self._recipe == JOINT else self._run_phases(models_directory)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(asdict(result)).encode())
        return TrialResult(**json.loads(path.read_bytes()))

    def _run_joint(self, models_directory: Path | None) -> TrialResult:
        budget = self._protocol.joint_budget
        _, aps, angle = self._load_first_model(self._train.images, sum(self._sizes), budget, models_directory)
        return self._summarize(aps, None, angle, None)

    def _run_phases(self, models_directory: Path | None) -> TrialResult:
        methods, phases = RECIPES[self._recipe], split_images(self._train.images, self._sizes)
        if not all(phases):
            raise RtiodError(f"a phase of {self._protocol.phases} has no images in {self._train.path}; use more data")
        model, base_aps, _ = self._load_first_model(
            phases[0], self._sizes[0], self._protocol.base_budget, models_directory
        )
        classes = replace(
            self._train, images=[image for images in phases for image in images]
        ).get_classes_with_counts()
        classes = [info.model_copy(update={"output": index}) for index, info in enumerate(classes)]
        config = self._configure_phase(methods, self._protocol.phase_budget)
        exemplars, probes = list[LabelledImage](), list[TrainingProbe]()
        for phase in range(1, len(phases)):
            old_count, count = model.base.classes, model.base.classes + self._sizes[phase]
            exemplars += self._select_exemplars(model.to(config.hardware.device), phases[phase - 1], methods)
            new_classes = [info.model_copy(update={"output": None}) for info in classes[old_count:count]]
            torch.manual_seed(self._protocol.seed)
            student = create_student(model, classes[:old_count] + new_classes, range(old_count, count))
            probes.append(TrainingProbe(student.model, self._test.images, old_count, self._preprocessing))
            train_phase(student, phases[phase], exemplars, config, after_step=probes[-1])
            model = student.model
        aps, angle = evaluate_model(model, self._test, self._preprocessing)
        result = self._summarize(aps, base_aps, angle, probes[0])
        if self._validation is None:
            return result
        validation_aps, _ = evaluate_model(model, self._validation, self._preprocessing)
        return replace(result, validation_ap=fmean(validation_aps.values()))

    def _load_first_model(
        self, images: Sequence[LabelledImage], class_count: int, budget: Budget, models_directory: Path | None
    ) -> tuple[DetectionModel, dict[str, float], float | None]:
        """Return the model and its `evaluate_model` results, training it unless it is stored."""
        protocol, methods = self._protocol, RECIPES[self._recipe] & _FIRST_PHASE_METHODS
        flags = {"base_prototypes": Method.prior_queries in methods, "base_projection": Method.hierarchy in methods}
        classes = replace(self._train, images=list(images)).get_classes_with_counts()[:class_count]
        student = create_first_student(
            self._model_config.model_copy(update=flags), self._preprocessing, classes, protocol.seed
        )
        key = self._compute_key(student.model.config, self._preprocessing, class_count)
        if models_directory is None:
            weight = protocol.hyperparameters.hierarchy_weight if Method.hierarchy in methods else None
            settings = self._compute_key(budget, protocol.seed, protocol.batch_size, protocol.flip, weight)
            path = self._directory / "models" / f"{key}-{settings}.safetensors"
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    train_phase(student, images, [], self._configure_phase(methods, budget))
                    scores = evaluate_model(student.model, self._test, self._preprocessing)
                    write_atomically(path.with_suffix(".json"), json.dumps(scores).encode())
                    write_atomically(path, serialize_weights(student.model))
        elif not (path := min(models_directory.glob(f"models/{key}-*.safetensors"), default=Path())).is_file():
            raise RtiodError(
                f"{models_directory} has no {self._recipe} model of these classes and images; leave out --models-from"
            )
        student.model.load_state_dict(load_file(path))
        aps, angle = json.loads(path.with_suffix(".json").read_bytes())
        return student.model.eval(), aps, angle

    def _select_exemplars(
        self, model: DetectionModel, images: Sequence[LabelledImage], methods: Methods
    ) -> list[LabelledImage]:
        """A random subset preserves the class distribution, as CL-DETR's selection does."""
        count = max(1, round(MEMORY_FRACTION * len(images)))
        if not methods & {Method.replay, Method.replay_stage}:
            return []
        if Method.manifold in methods:
            return select_support_images(images, predict_queries(model, images, self._preprocessing), count)
        return [images[index] for index in np.random.default_rng(self._protocol.seed).permutation(len(images))[:count]]

    def _configure_phase(self, methods: Methods, budget: Budget) -> PhaseConfig:
        protocol = self._protocol
        return PhaseConfig(
            self._preprocessing,
            methods,
            budget,
            protocol.seed,
            flip=protocol.flip,
            batch_size=protocol.batch_size,
            compile=protocol.compile,
            hyperparameters=protocol.hyperparameters,
        )

    def _compute_key(self, *settings: object) -> str:
        return hashlib.sha256(repr((self._data_digest, settings)).encode()).hexdigest()[:12]

    def _summarize(
        self, aps: dict[str, float], base_aps: dict[str, float] | None, angle: float | None, probe: TrainingProbe | None
    ) -> TrialResult:
        old = aps.keys() & {info.name for info in self._train.classes[: self._sizes[0]]}
        return TrialResult(
            self._protocol.phases,
            self._recipe,
            self._protocol.seed,
            old_ap=fmean(aps[name] for name in old),
            new_ap=fmean(aps[name] for name in aps.keys() - old),
            all_ap=fmean(aps.values()),
            base_ap=fmean(base_aps[name] for name in old) if base_aps else None,
            class_angle=angle,
            instability=probe.instability if probe else None,
            gradient_ratio=probe.gradient_ratio if probe else None,
        )
