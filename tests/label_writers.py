"""Writers of a dataset in each format's usual layout. Each returns the path to pass to `read_labels`."""

import json
import shutil

from PIL import Image

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_blank_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (320, 240), "grey").save(path)
    return path


def copy_images(dataset, directory):
    """Copy each image, and yield it with its boxes as (class name, xyxy) pairs."""
    directory.mkdir(parents=True, exist_ok=True)
    for image in dataset.images:
        shutil.copy(image.path, directory)
        yield (
            image,
            [(dataset.classes[label].name, box) for label, box in zip(image.labels, image.xyxy.tolist(), strict=True)],
        )


def format_yolo_lines(image):
    size = (image.width, image.height)
    rows = (
        (label, *(box[:2] + box[2:]) / 2 / size, *(box[2:] - box[:2]) / size)
        for label, box in zip(image.labels, image.xyxy, strict=True)
    )
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def write_ultralytics(root, dataset):
    for image, boxes in copy_images(dataset, root / "images/train"):
        if boxes:
            write_text(root / "labels/train" / f"{image.path.stem}.txt", format_yolo_lines(image))
    names = "".join(f"  {number}: {info.name}\n" for number, info in enumerate(dataset.classes))
    return write_text(root / "data.yaml", f"path: C:\\Users\\me\\signs\ntrain: images/train\nval:\nnames:\n{names}")


def write_darknet(root, dataset):
    for image, _ in copy_images(dataset, root / "obj_train_data"):
        write_text(root / "obj_train_data" / f"{image.path.stem}.txt", format_yolo_lines(image))
    write_text(root / "obj.names", "\n".join(info.name for info in dataset.classes))
    write_text(root / "train.txt", "\n".join(f"data\\obj_train_data\\{image.path.name}" for image in dataset.images))
    return write_text(root / "obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n")


def write_voc(root, dataset):
    def format_tags(**values):
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())

    for image, boxes in copy_images(dataset, root / "JPEGImages"):
        part = format_tags(name="bolt", bndbox=format_tags(**dict.fromkeys(CORNERS, 1)))
        objects = (
            format_tags(
                object=format_tags(name=name, part=part, bndbox=format_tags(**dict(zip(CORNERS, box, strict=True))))
            )
            for name, box in boxes
        )
        # The file name is stale, and is even another image's.
        head = format_tags(filename="00005.jpg", size=format_tags(width=image.width, height=image.height))
        write_text(root / "Annotations" / f"{image.path.stem}.xml", format_tags(annotation=head + "".join(objects)))
    return root / "Annotations"


def write_mtsd(root, dataset):
    for image, boxes in copy_images(dataset, root / "images"):
        objects = [
            {"label": name, "bbox": dict(zip(CORNERS, box, strict=True)), "properties": {}} for name, box in boxes
        ]
        document = {"width": image.width, "height": image.height, "ispano": False, "objects": objects}
        write_text(root / "annotations" / f"{image.path.stem}.json", json.dumps(document))
    return root / "annotations"


def write_short(root, dataset):
    images = [
        {"file": f"photos/{image.path.name}", "boxes": [{"class": name, "box": box} for name, box in boxes]}
        for image, boxes in copy_images(dataset, root / "photos")
    ]
    first, *others = (info.name for info in dataset.classes)
    return write_text(
        root / "signs.json", json.dumps({"classes": [{"name": first, "parents": ["signs"]}, *others], "images": images})
    )
