"""`rtiod pack`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod.cli.options import Model
from rtiod_runtime.errors import escape_unprintable


def pack(
    out: Annotated[Path, Option(metavar="FILE.rtiod", help="The pack to write.")],
    model: Model = None,
    pictures: Annotated[
        bool, Option("--pictures", help="Include image crops, which other base models and trained classes need.")
    ] = False,
) -> None:
    """Write what a model has learned to one small file, for `rtiod merge` on other vehicles.

    Example: rtiod pack --out van-3.rtiod
    """
    from rtiod.continual.pack import write_pack
    from rtiod_runtime.model_store.directory import ModelDirectory

    written = write_pack(ModelDirectory.open(model), out, pictures)
    counts = f"classes: {len(written.classes)}, changes: {len(written.changes)}, images: {len(written.crops)}"
    print(escape_unprintable(f"Wrote {out}, {out.stat().st_size / 1000:.0f} kB ({counts})."))
    if not pictures and (trained := [info.name for info in written.classes if info.taught]):
        warning = f"{trained[0]} is in a branch, so `rtiod merge` will refuse this pack; add --pictures."
        print(escape_unprintable(warning))
