"""`rtiod classes`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from rtiod.cli.options import Json, Model
from rtiod.cli.tables import print_table
from rtiod_runtime import DEFAULT_THRESHOLD

if TYPE_CHECKING:
    from pathlib import Path

    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.model_store.version import Version

app = typer.Typer(rich_markup_mode=None)
Names = Annotated[list[str], Argument(metavar="NAME...", help="Names, or patterns such as 'warning--*'.")]


@app.callback(invoke_without_command=True)
def list_classes(context: typer.Context, model: Model = None, as_json: Json = False) -> None:
    """List the classes in use, or change them. Each change is a new version.

    Example: rtiod classes add regulatory--no-u-turn 'warning--*'
    """
    if context.invoked_subcommand:
        return
    rows = [
        {
            "name": info.name,
            "id": info.id,
            "answered_by": "branch" if info.taught else "class head" if info.output is None else "network",
            "meaning": info.meaning,
            "boxes": info.boxes,
            "threshold": info.threshold or DEFAULT_THRESHOLD,
        }
        for info in _open_directory(context, model).read_version().manifest.classes
    ]
    if as_json:
        print(json.dumps(rows))
    else:
        cells = ((row["name"], row["answered_by"], row["boxes"], f"{row['threshold']:.2f}") for row in rows)
        print_table(("Class", "Answered by", "Boxes", "Threshold"), cells)


@app.command("search")
def search_catalogue(
    context: typer.Context,
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="[default: list them all]")] = None,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Find names in the catalogue.

    Example: rtiod classes search u turn
    """
    from rtiod_runtime.model_store.catalogue import get_meaning_owners, search_class_names

    owners = get_meaning_owners(_open_directory(context, model).read_version())
    matches = search_class_names(owners, " ".join(words)) if words else list(owners)
    if _is_json_requested(context, as_json):
        print(json.dumps([{"name": name, "in_use_as": owners[name]} for name in matches]))
    else:
        print_table(("Meaning", "In use as"), ((name, owners[name]) for name in matches))


@app.command("add")
def add_classes(context: typer.Context, names: Names, model: Model = None, as_json: Json = False) -> None:
    """Add signs or COCO classes from the catalogue. They need no examples.

    Example: rtiod classes add car person 'traffic light' regulatory--no-u-turn
    """
    from rtiod.continual.class_edits import add_classes

    _print_result(add_classes(_open_directory(context, model), names), _is_json_requested(context, as_json))


@app.command("rename")
def rename_class(context: typer.Context, old: str, new: str, model: Model = None, as_json: Json = False) -> None:
    """Give a class another name.

    Example: rtiod classes rename "give way" yield
    """
    from rtiod.continual.class_edits import rename_class

    _print_result(rename_class(_open_directory(context, model), old, new), _is_json_requested(context, as_json))


@app.command("remove")
def remove_classes(context: typer.Context, names: Names, model: Model = None, as_json: Json = False) -> None:
    """Stop reporting classes, and forget their examples.

    Example: rtiod classes remove snow
    """
    from rtiod.continual.class_edits import remove_classes

    _print_result(remove_classes(_open_directory(context, model), names), _is_json_requested(context, as_json))


def _open_directory(context: typer.Context, model: "Path | None") -> "ModelDirectory":
    """--model may also come before the subcommand."""
    from rtiod_runtime.model_store.directory import ModelDirectory

    return ModelDirectory.open(model or (context.parent or context).params.get("model"))


def _is_json_requested(context: typer.Context, as_json: bool) -> bool:
    return as_json or (context.parent or context).params["as_json"]


def _print_result(version: "Version", as_json: bool) -> None:
    from rtiod_runtime.model_store.report import Report

    if as_json:
        print(Report.create_untested(version, version.manifest.provenance.source).to_json())
    else:
        print(f"Version {version.number} is current, with {len(version.manifest.classes)} classes.")
