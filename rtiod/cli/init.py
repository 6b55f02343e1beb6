"""`rtiod init`."""

from typing import Annotated

from typer import Option

from rtiod.cli.options import Model


def init(
    model: Model = None,
    source: Annotated[str, Option("--from", metavar="starter|HUB_ID|DIR", help="What to start from.")] = "starter",
) -> None:
    """Make a model directory from the starter or published weights.

    Example: rtiod init --model coco --from PekingU/rtdetr_v2_r18vd
    """
    from rtiod.versioning.init import init

    version = init(model, source)
    print(f"{version.directory_path} holds version {version.number}, with {len(version.manifest.classes)} classes.")
