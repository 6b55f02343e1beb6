"""The model that a phase trains, and the mapping from classes to the outputs of its head."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rtiod.continual.teacher import Teacher
from rtiod.data.dataset import BACKGROUND, LabelledImage
from rtiod.models.config import ModelConfig
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import copy_weights
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing

CLASS_AGNOSTIC_OUTPUT = 0  # the only output of the base head of a model with a crop embedder


@dataclass(frozen=True)
class Student:
    model: DetectionModel
    classes: list[ClassInfo]  # as they will be stored
    outputs: dict[int, int]  # class index to output of the trained head
    taught_outputs: set[int]  # those that the phase's images label
    served_outputs: set[int]
    teacher: Teacher | None  # None in the first phase

    @property
    def labelled_outputs(self) -> set[int]:
        """The outputs whose objects the images label exhaustively. A class-agnostic output is never one of them."""
        return set() if self.model.embedder and not self.model.branch else self.taught_outputs

    def relabel(self, images: Sequence[LabelledImage]) -> list[LabelledImage]:
        """Replace class indices by outputs. An object whose class has no output becomes a negative."""
        return [
            replace(
                image, labels=np.array([self.outputs.get(label, BACKGROUND) for label in image.labels.tolist()], int)
            )
            for image in images
        ]

    def list_output_classes(self) -> list[ClassInfo]:
        """Return a class for each output. An output without exactly one class gets a placeholder."""
        by_output: dict[int, ClassInfo | None] = {}
        for label, output in self.outputs.items():
            by_output[output] = None if output in by_output else self.classes[label]
        return [
            by_output.get(output) or ClassInfo(name=str(output)) for output in range(self.model.newest_head.classes)
        ]


def create_first_student(
    config: ModelConfig, preprocessing: Preprocessing, classes: Sequence[ClassInfo], seed: int
) -> Student:
    """Return an untrained model with one output for each class."""
    torch.manual_seed(seed)
    indices = range(len(classes))
    served = [info.model_copy(update={"output": index}) for index, info in enumerate(classes)]
    model = DetectionModel(config, preprocessing, len(classes))
    return Student(model, served, {index: index for index in indices}, set(indices), set(indices), None)


def create_student(
    parent: DetectionModel,
    classes: Sequence[ClassInfo],
    taught: Collection[int],
    branch: bool = False,
    excluded: Collection[int] = (),
) -> Student:
    """Return a copy of `parent` with outputs for the indices `taught` of `classes`, which extend the parent's.

    With `branch`, only a second head trains, and the base head's outputs stay exact. Otherwise the backbone and the
    base head train, and take over the classes of that second head. A general branch never trains, and the classes in
    `excluded`, which another network serves, get no output unless they are taught.
    """
    general = {label for label, info in enumerate(classes) if _is_in_general_branch(parent, info)}
    if conflicts := general.intersection(taught):
        raise RtiodError(f"{classes[min(conflicts)].name} is in a frozen general branch; teach it without --mode")
    in_branch = _get_branch_outputs(parent, classes)
    trained = {*taught, *in_branch} if branch else set(range(len(classes))).difference(general, excluded).union(taught)
    if parent.embedder and not branch:
        outputs, output_count = dict.fromkeys(trained, CLASS_AGNOSTIC_OUTPUT), 1
    else:
        outputs, output_count = _assign_outputs(parent, classes, trained)
    model = (
        _copy_with_branch(parent, output_count)
        if branch
        else _copy_without_branch(parent, output_count, in_branch.values())
    )

    def describe_output(output: int) -> dict[str, object]:
        if branch:
            return {"taught": True, "output": parent.general_classes + output}
        return {"taught": False, "output": None if parent.embedder else output}

    served = [
        info.model_copy(update=describe_output(outputs[label])) if label in trained else info
        for label, info in enumerate(classes)
    ]
    teacher = Teacher(parent, set(in_branch.values()) if output_count > 1 else ())
    return Student(
        model, served, outputs, {outputs[label] for label in taught}, {outputs[label] for label in trained}, teacher
    )


def _copy_with_branch(parent: DetectionModel, output_count: int) -> DetectionModel:
    """The branch starts as the parent's newest head, so its first outputs are always the base head's."""
    model, source = copy.deepcopy(parent), parent.newest_head
    flags = {
        "branch_prototypes": source.decoder.selector.uses_prototypes,
        "branch_projection": source.projection is not None,
    }
    model.config = parent.config.model_copy(update=flags)
    copy_weights(source, model.add_branch(output_count))
    return model


def _copy_without_branch(parent: DetectionModel, output_count: int, branch_outputs: Collection[int]) -> DetectionModel:
    """The base head is the better start, since a branch forgets old classes. The branch's classes keep their rows."""
    model = copy.deepcopy(parent)
    model.config = parent.config.model_copy(update={"branch_prototypes": False, "branch_projection": False})
    model.base, model.branch = model.build_base(output_count), None
    copy_weights(parent.base, model.base)
    if parent.branch and not parent.embedder:
        rows, branch_weights = list(branch_outputs), parent.branch.state_dict()
        for name, tensor in model.base.state_dict().items():
            if "class_head" in name and name in branch_weights and tensor.shape[:1] == (output_count,):
                tensor[rows] = branch_weights[name][rows].to(tensor.device)
    return model


def _is_in_general_branch(model: DetectionModel, info: ClassInfo) -> bool:
    return info.taught and info.output is not None and info.output < model.general_classes


def _get_branch_outputs(model: DetectionModel, classes: Sequence[ClassInfo]) -> dict[int, int]:
    return {
        label: info.output - model.general_classes
        for label, info in enumerate(classes)
        if info.taught and info.output is not None and not _is_in_general_branch(model, info)
    }


def _assign_outputs(
    parent: DetectionModel, classes: Sequence[ClassInfo], trained: Collection[int]
) -> tuple[dict[int, int], int]:
    """Keep existing outputs, and append one for each class in `trained` without any. Also return the count."""
    outputs = {label: info.output for label, info in enumerate(classes) if info.output is not None and not info.taught}
    outputs |= _get_branch_outputs(parent, classes)
    first, added = parent.newest_head.classes, sorted(set(trained) - outputs.keys())
    outputs |= {label: first + offset for offset, label in enumerate(added)}
    if parent.embedder:  # gallery classes are objects of the class-agnostic output
        gallery = [label for label, info in enumerate(classes) if label not in outputs and not info.taught]
        outputs |= dict.fromkeys(gallery, CLASS_AGNOSTIC_OUTPUT)
    return outputs, first + len(added)
