"""The COCO files inside a model directory: replay memory and regression sets."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, FiniteFloat

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.validation import wrap_validation_errors


class _CocoRecord(BaseModel):
    model_config = ConfigDict(extra="allow")


class CocoImageEntry(_CocoRecord):
    id: int
    file_name: str


class CocoAnnotation(_CocoRecord):
    image_id: int
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # xywh
    iscrowd: int = 0


class CocoCategory(_CocoRecord):
    id: int
    name: str
    class_id: str | None = None  # `ClassInfo.id`, if the model had the class when the file was written


class StoredLabels(_CocoRecord):
    images: list[CocoImageEntry]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]

    @classmethod
    def read(cls, path: Path) -> "StoredLabels":
        """Parse `path`. It is untrusted, so an image outside its directory raises RtiodError."""
        remedy = "restore it from a copy, or delete it"
        with wrap_validation_errors(f"{path} is damaged", remedy):
            labels = cls.model_validate_json(path.read_bytes())
        directory = path.parent.resolve()
        for name in (Path(image.file_name) for image in labels.images):
            if ".." in name.parts or name.anchor or not (directory / name).resolve().is_relative_to(directory):
                raise RtiodError(f"{path} leads outside its directory, to {name}; {remedy}")
        return labels

    def remove_images(self, image_ids: Container[int]) -> None:
        self.images = [image for image in self.images if image.id not in image_ids]
        self.annotations = [annotation for annotation in self.annotations if annotation.image_id not in image_ids]

    def remap_classes(self, labels: Mapping[str, int], classes: Sequence[ClassInfo]) -> None:
        """Renumber the categories, given the index in `classes` for each old name. Remove images of other classes."""
        mapping = {category.id: labels[category.name] for category in self.categories if category.name in labels}
        objects = (annotation for annotation in self.annotations if not annotation.iscrowd)
        self.remove_images({annotation.image_id for annotation in objects if annotation.category_id not in mapping})
        for annotation in self.annotations:
            annotation.category_id = mapping.get(annotation.category_id, 0)
        self.categories = [CocoCategory(id=label, name=info.name) for label, info in enumerate(classes)]
