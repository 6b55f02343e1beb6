"""`rtiod detect`: runs one version on image files and writes the outputs."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from threading import Event

from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory, ModelPath
from rtiod_runtime.outputs.annotated import AnnotatedImageWriter
from rtiod_runtime.outputs.detection_files import open_detections_output
from rtiod_runtime.serving.blur_detector import open_image_blur
from rtiod_runtime.serving.class_filter import ClassFilter, add_requested_meanings
from rtiod_runtime.serving.pipeline import detect_frames
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.files import open_image_files
from rtiod_runtime.utils.backend_config import BackendChoice, Precision
from rtiod_runtime.utils.cpu import split_cores
from rtiod_runtime.utils.output_paths import OutputGuard
from rtiod_runtime.utils.progress import show_progress


def detect(
    paths: list[Path],
    model: ModelPath = None,
    *,
    threshold: float | None = None,
    backend: BackendChoice = "auto",
    precision: Precision | None = None,
    classes: Sequence[str] = (),
    out: Path | None = None,
    save: Path | None = None,
    blur_classes: Sequence[str] = (),
) -> None:
    source, directory = open_image_files(paths), ModelDirectory.open(model)
    version = add_requested_meanings(directory.read_version(), classes)
    class_filter = ClassFilter(classes, version.manifest.class_names)
    guard = OutputGuard([*source.paths, directory.path])
    worker_count, thread_count = split_cores(len(source.paths))
    source.decoder_count = worker_count
    with ExitStack() as cleanup:
        outputs = [cleanup.enter_context(open_detections_output(out, guard, images=source.paths))]
        if save:
            blur = open_image_blur(directory, blur_classes, backend)
            outputs.append(AnnotatedImageWriter(save, source.paths, guard, blur).write)
        detector = VersionDetector(
            model,
            threshold,
            version=version,
            precision=precision,
            threads=thread_count,
            backend=backend,
            select_class=class_filter.matches,
        )
        # Lines on a terminal show progress by themselves.
        update_progress = cleanup.enter_context(show_progress("Detecting", len(source.paths), hidden=not out))
        results = detect_frames(FrameFeed([source], Event()), lambda: detector, worker_count)
        for result in cleanup.enter_context(closing(results)):
            for write_result in outputs:
                write_result(result)
            update_progress(result.frame.index + 1, "")
