"""`rtiod merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from rtiod.cli.options import Background, Json, Model
from rtiod.cli.reports import print_update


def merge(
    packs: Annotated[list[Path], Argument(metavar="FILE.rtiod...", help="Packs from `rtiod pack`.")],
    model: Model = None,
    background: Background = False,
    as_json: Json = False,
) -> None:
    """Add what other models have been taught, if it passes the acceptance test.

    Example: rtiod merge van-3.rtiod van-7.rtiod
    """
    from rtiod.continual.merge import merge_packs
    from rtiod_runtime.model_store.directory import ModelDirectory

    print_update(lambda: merge_packs(ModelDirectory.open(model), packs, background), as_json)
