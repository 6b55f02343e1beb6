"""`rtiod history`."""

import json

from rtiod.cli.options import Json, Model
from rtiod.cli.tables import print_table
from rtiod_runtime.errors import escape_unprintable


def history(model: Model = None, as_json: Json = False) -> None:
    """List the versions of a model. A star marks the current one.

    Example: rtiod history --model signs
    """
    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.model_store.history import read_history

    entries = read_history(ModelDirectory.open(model))
    if as_json:
        print(json.dumps([each.model_dump() for each in entries]))
        return
    rows = (
        (f"{each.version}{' *' * each.current}", each.parent, each.created[:16], each.classes, each.made_by)
        for each in entries
    )
    print_table(("Version", "Parent", "Created (UTC)", "Classes", "Made by"), rows)
    for each in entries:
        for remark in filter(None, (each.problem, *each.warnings)):
            print(escape_unprintable(f"Version {each.version}: {remark}"))
