"""What each vehicle reports about itself, and the fleet's status as computed from those reports."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timezone

from pydantic import AwareDatetime, BaseModel

from rtiod_runtime.errors import RtiodError

HEARTBEAT_SECONDS = 15.0
_OFFLINE_SECONDS = 3 * HEARTBEAT_SECONDS
_MAX_PROBLEM_COUNT = 50
_MAX_REASON_LENGTH = 400


class ChangeProblem(BaseModel):
    change_id: str
    reason: str


class VehicleReport(BaseModel):
    vehicle_id: str
    last_seen: AwareDatetime  # by the vehicle's clock
    online: bool
    embedding_id: str
    model_id: str
    change_count: int
    change_digest: str
    held_back: list[ChangeProblem] = []  # valid, but failed this vehicle's acceptance test or was rolled back
    refused: list[ChangeProblem] = []  # unsigned, malformed, oversized or from another base model
    unpublished: list[ChangeProblem] = []  # rejected by the broker
    sources: dict[str, str] = {}  # health by source name

    def raise_for_unpublished(self) -> None:
        if self.unpublished:
            remedy = "check the broker's access rules and size limit"
            raise RtiodError(f"the broker rejects a change: {self.unpublished[0].reason}; {remedy}")


class VehicleStatus(VehicleReport):
    up_to_date: bool  # it serves exactly the broker's changes for its base model


class FleetStatus(BaseModel):
    connected: bool
    error: str | None = None
    change_count: int = 0
    vehicles: list[VehicleStatus] = []


def compute_change_digest(change_ids: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(change_ids)).encode()).hexdigest()[:16]


def list_problems(reasons: Mapping[str, str]) -> list[ChangeProblem]:
    """Convert the most recent of `reasons`, by change id, so that a report stays small."""
    recent = list(reasons.items())[-_MAX_PROBLEM_COUNT:]
    return [ChangeProblem(change_id=change_id, reason=reason[:_MAX_REASON_LENGTH]) for change_id, reason in recent]


def compute_vehicle_statuses(
    reports: Collection[VehicleReport], embedding_ids: Mapping[str, str | None]
) -> list[VehicleStatus]:
    """`embedding_ids` maps each change on the broker to its base model, or to None if it is malformed."""
    digests = {
        base_id: compute_change_digest(key for key, value in embedding_ids.items() if value == base_id)
        for base_id in {report.embedding_id for report in reports}
    }
    now = datetime.now(timezone.utc)
    return [
        VehicleStatus(
            **report.model_dump(exclude={"online"}),
            online=report.online and (now - report.last_seen).total_seconds() < _OFFLINE_SECONDS,
            up_to_date=report.change_digest == digests[report.embedding_id],
        )
        for report in sorted(reports, key=lambda report: report.vehicle_id)
    ]
