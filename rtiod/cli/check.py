"""`rtiod check`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rtiod.cli.options import Images, Json, Model
from rtiod.cli.tables import print_table
from rtiod_runtime.errors import escape_unprintable


def check(
    labels: Annotated[Path, Argument(metavar="PATH", help="Labels, or images that each show one object.")],
    images: Images = None,
    model: Model = None,
    sheet: Annotated[
        Path | None, Option(metavar="FILE.jpg", help="The contact sheet. [default: in your cache]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Read labels as training would; count and draw them.

    Example: rtiod check signs.json --sheet boxes.jpg
    """
    from platformdirs import user_cache_path

    from rtiod.data.formats import read_labels
    from rtiod.data.formats.context import LabelsError
    from rtiod.data.inspection import MIN_SIDE, count_small_objects, render_contact_sheet
    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.utils.files import write_atomically
    from rtiod_runtime.utils.images import encode_image
    from rtiod_runtime.utils.output_paths import IMAGE_FILE, OutputGuard

    try:
        dataset = read_labels(labels, images)
    except LabelsError as error:
        lines = "\n".join(map(escape_unprintable, error.problems))
        print(json.dumps({"problems": error.problems}) if as_json else lines)
        raise
    directory = ModelDirectory.open(model)
    preprocessing = directory.read_version().manifest.preprocessing
    sheet = sheet or user_cache_path("rtiod") / "contact-sheet.jpg"
    OutputGuard([directory.path, *dataset.files, *(image.path for image in dataset.images)]).claim(sheet, IMAGE_FILE)
    sheet.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(sheet, encode_image(render_contact_sheet(dataset, preprocessing), sheet.suffix))

    box_counts = {info.name: count for info, count in zip(dataset.classes, dataset.count_boxes(), strict=True)}
    small_counts = count_small_objects(dataset, preprocessing)
    single_object_images = [image for image in dataset.images if image.is_single_object]
    counts = {
        "images": len(dataset.images),
        "boxes": sum(box_counts.values()),
        "classes": len(box_counts),
        "images_without_boxes": sum(not len(image.labels) for image in dataset.images),
        "crowd_regions": sum(int(image.crowd.sum()) for image in dataset.images),
    }
    if as_json:
        by_class = {"boxes_per_class": box_counts, "too_small": small_counts}
        print(json.dumps({**counts, **by_class, "close_ups": len(single_object_images), "sheet": str(sheet)}))
        return
    if single_object_images:
        print_table(("Class", "Images"), box_counts.items())
        transparent = sum(image.alpha is not None for image in single_object_images)
        print(f"{len(single_object_images)} images without boxes, each of one object, in {len(box_counts)} classes.")
        print(f"Transparency outlines the object in {transparent}; `rtiod learn` finds it in any others.")
    elif not box_counts:
        print(f"{len(dataset.images)} images and no boxes: `rtiod learn` takes them as negatives.")
    else:
        rows = ((name, count, small_counts.get(name)) for name, count in box_counts.items())
        print_table(("Class", "Boxes", "Too small"), rows)
        print(", ".join(f"{count} {noun.replace('_', ' ')}" for noun, count in counts.items() if count))
    if small_counts:
        size, remedy = f"{preprocessing.width}×{preprocessing.height}", "crop closer, or train with a larger --size"
        print(f"Objects under {MIN_SIDE} pixels at {size} are rarely found; {remedy}.")
    print(f"The contact sheet is at {sheet}")
