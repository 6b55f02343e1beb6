"""`rtiod export`."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from typer import Option

from rtiod.cli.options import Frames, Model, Precision, VersionNumber
from rtiod_runtime.utils.backend_config import BackendName, Format

_VERIFIED_FRAME_COUNT = 16


def export(
    format_name: Annotated[
        Literal[Format, "deepstream"], Option("--format", help="docs/export.md describes the formats.")
    ] = "onnx",
    model: Model = None,
    precision: Precision = None,
    version: VersionNumber = None,
    images: Frames = None,
    out: Annotated[Path | None, Option(metavar="PATH", help="[default: the model directory's cache]")] = None,
    served: Annotated[
        bool, Option("--served", hidden=True, help="Create only the export that rtiod itself runs.")
    ] = False,
) -> None:
    """Export a graph or an engine, verify it against torch, and print its path.

    Example: rtiod export --format onnx --precision fp32 --out signs.onnx
    """
    from rtiod.versioning.deepstream import export_for_deepstream
    from rtiod.versioning.export import export_version, report_omitted_classes
    from rtiod_runtime.backends.selection import resolve_backend_config
    from rtiod_runtime.errors import RtiodError
    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.sources.files import sample_frames
    from rtiod_runtime.utils.files import write_atomically
    from rtiod_runtime.utils.output_paths import FileKind, OutputGuard

    directory = ModelDirectory.open(model)
    model_version, guard = directory.read_version(version), OutputGuard([images, directory.path])
    frames = sample_frames(images, _VERIFIED_FRAME_COUNT) if images else ()
    if format_name == "deepstream":
        if not out:
            raise RtiodError("DeepStream needs three files; give --out a directory for them")
        report_omitted_classes(model_version)
        export_for_deepstream(model_version, precision or "fp16", frames, out, guard)
        print(out)
        return
    config = resolve_backend_config(model_version.manifest, format_name, precision)
    is_onnx, is_backend = config.format.suffix == "onnx", format_name in get_args(BackendName)
    if out and not (is_onnx or config.is_engine):
        raise RtiodError(f"only rtiod runs the {format_name} format; omit --out, or use --format onnx")
    if out:
        graph, engine = FileKind("an ONNX graph", (".onnx",)), FileKind("an engine", (".engine", ".plan", ".trt"))
        guard.claim(out, graph if is_onnx else engine)
    # An engine takes minutes to build, so its standalone variant is built only for --out.
    if standalone := bool(out or not is_backend or (is_onnx and not served)):
        report_omitted_classes(model_version)
    if is_backend:
        path = export_version(directory, model_version, config, frames)
    if standalone:
        path = export_version(directory, model_version, config, frames, standalone=True)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, path.read_bytes())
    print(out or path)
