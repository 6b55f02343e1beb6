"""`rtiod sync` and `rtiod fleet`."""

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rtiod.cli.options import Json, Model, VehicleId
from rtiod.cli.tables import print_table
from rtiod_runtime.errors import escape_unprintable

if TYPE_CHECKING:
    from rtiod_runtime.fleet.status import ChangeProblem

FleetAddress = Annotated[str, Option("--fleet", metavar="URL", help="mqtt://HOST/PREFIX. Needs RTIOD_FLEET_KEY.")]

app = typer.Typer(
    help="Show the vehicles and changes of a fleet, or retract a change.", no_args_is_help=True, rich_markup_mode=None
)


def sync(
    fleet: FleetAddress,
    model: Model = None,
    vehicle_id: VehicleId = None,
    accept: Annotated[
        list[str] | None, Option(metavar="ID", help="Serve this held-back change anyway. May be repeated.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Exchange changes with the fleet once, then exit.

    Example: rtiod sync --fleet mqtt://broker/depot
    """
    from rtiod.continual.fleet_replica import open_replica
    from rtiod_runtime.fleet.replica import read_held_back
    from rtiod_runtime.fleet.service import FleetService
    from rtiod_runtime.model_store.change import resolve_change_id
    from rtiod_runtime.model_store.directory import ModelDirectory

    directory = ModelDirectory.open(model)
    held_back_ids = {*read_held_back(directory), *directory.read_rolled_back_ids()}
    replica = open_replica(directory, [resolve_change_id(prefix, held_back_ids) for prefix in accept or ()])
    service = FleetService(replica, fleet, vehicle_id)
    report, version = service.exchange_once(), directory.read_version()
    conflicts = [conflict.message for conflict in replica.log.state.conflicts]
    counts = {"published": service.published_count, "applied": replica.applied_count}
    if as_json:
        print(json.dumps(report.model_dump(mode="json") | counts | {"version": version.number, "conflicts": conflicts}))
    else:
        _print_conflicts(conflicts)
        _print_problems("Held back", report.held_back)
        _print_problems("Refused", report.refused)
        print("Changes: {published} published, {applied} applied.".format(**counts))
        print(f"Version {version.number} is current.")
    report.raise_for_unpublished()


@app.command("status")
def show_status(fleet: FleetAddress, as_json: Json = False) -> None:
    """List each vehicle: last seen, up to date or not, changes held back, and source health.

    Example: rtiod fleet status --fleet mqtt://broker/depot
    """
    from rtiod_runtime.fleet.service import fetch_fleet_status

    status = fetch_fleet_status(fleet)
    if as_json:
        print(status.model_dump_json(ensure_ascii=True))
        return
    rows = (
        (
            vehicle.vehicle_id,
            f"{vehicle.last_seen:%Y-%m-%d %H:%M:%S}",
            "yes" if vehicle.online else "no",
            "yes" if vehicle.up_to_date else "no",
            len(vehicle.held_back),
            ", ".join(f"{name}: {health}" for name, health in vehicle.sources.items()),
        )
        for vehicle in status.vehicles
    )
    print_table(("Vehicle", "Last seen (UTC)", "Online", "Up to date", "Held back", "Sources"), rows)
    for vehicle in status.vehicles:
        _print_problems(f"{vehicle.vehicle_id} holds back", vehicle.held_back)
        _print_problems(f"{vehicle.vehicle_id} refuses", vehicle.refused)
        _print_problems(f"{vehicle.vehicle_id} cannot publish", vehicle.unpublished)
    if status.error:
        print(escape_unprintable(status.error))


@app.command("changes")
def list_changes(model: Model = None, as_json: Json = False) -> None:
    """List this model's changes, the conflicts between them, and the changes that it holds back.

    Example: rtiod fleet changes
    """
    from pydantic_core import to_jsonable_python

    from rtiod_runtime.fleet.replica import read_held_back
    from rtiod_runtime.fleet.status import ChangeProblem
    from rtiod_runtime.model_store.change import SHORT_ID_LENGTH
    from rtiod_runtime.model_store.change_storage import read_change_log
    from rtiod_runtime.model_store.directory import ModelDirectory

    directory = ModelDirectory.open(model)
    log = read_change_log(directory.read_version())
    reasons = read_held_back(directory).items()
    held_back = [ChangeProblem(change_id=key, reason=reason) for key, reason in reasons if key not in log.changes]
    if as_json:
        records = {"changes": log.summarize(), "conflicts": log.state.conflicts, "held_back": held_back}
        print(json.dumps(to_jsonable_python(records)))
        return
    rows = (
        (
            summary.id[:SHORT_ID_LENGTH],
            summary.created[:16],
            summary.vehicle,
            summary.kind + " (retracted)" * (not summary.active),
            ", ".join(summary.classes[:3]) + ", ..." * (len(summary.classes) > 3) or summary.source,
        )
        for summary in log.summarize()
    )
    print_table(("Change", "Created (UTC)", "Vehicle", "Kind", "Subject"), rows)
    _print_conflicts(conflict.message for conflict in log.state.conflicts)
    _print_problems("Held back", held_back)


@app.command("retract")
def retract_changes(
    change_ids: Annotated[list[str], Argument(metavar="ID...", help="From `rtiod fleet changes`; a prefix will do.")],
    model: Model = None,
    fleet: Annotated[
        str | None, Option(metavar="URL", help="Publish now. [default: with the next `sync` or `serve --fleet`]")
    ] = None,
    vehicle_id: VehicleId = None,
    as_json: Json = False,
) -> None:
    """Undo changes on every vehicle, and keep all other changes. Retracting a retraction restores its change.

    Example: rtiod fleet retract 3f2a9c --fleet mqtt://broker/depot
    """
    from rtiod.continual.class_edits import retract_changes
    from rtiod.continual.fleet_replica import open_replica
    from rtiod_runtime.fleet.service import FleetService
    from rtiod_runtime.model_store.directory import ModelDirectory
    from rtiod_runtime.model_store.report import Report
    from rtiod_runtime.utils.vehicle_id import resolve_vehicle_id

    directory = ModelDirectory.open(model)
    if vehicle_id is not None:
        os.environ["RTIOD_VEHICLE_ID"] = resolve_vehicle_id(vehicle_id)  # the author that the retraction records
    if fleet:
        FleetService(open_replica(directory), fleet, vehicle_id).exchange_once()  # this model may lack the change
    retract_changes(directory, change_ids)
    if fleet:
        FleetService(open_replica(directory), fleet, vehicle_id).exchange_once().raise_for_unpublished()
    version = directory.read_version()
    if as_json:
        print(Report.create_untested(version, version.manifest.provenance.source).to_json())
    else:
        print(f"Version {version.number} is current, with {len(version.manifest.classes)} classes.")


def _print_conflicts(messages: Iterable[str]) -> None:
    for message in messages:
        print(escape_unprintable(f"Conflict: {message}."))


def _print_problems(label: str, problems: Iterable["ChangeProblem"]) -> None:
    from rtiod_runtime.model_store.change import SHORT_ID_LENGTH

    for problem in problems:
        print(escape_unprintable(f"{label} {problem.change_id[:SHORT_ID_LENGTH]}: {problem.reason}."))
