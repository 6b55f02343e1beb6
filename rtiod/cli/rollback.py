"""`rtiod rollback`."""

from typing import Annotated

from typer import Option

from rtiod.cli.options import Model


def rollback(
    model: Model = None,
    to: Annotated[int | None, Option(metavar="N", help="Any version. [default: the current one's parent]")] = None,
) -> None:
    """Make another version current. A running `serve` follows.

    Example: rtiod rollback --to 1
    """
    from rtiod_runtime.model_store.directory import ModelDirectory

    print(f"Version {ModelDirectory.open(model).rollback(to).number} is current.")
