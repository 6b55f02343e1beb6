"""`rtiod serve`."""

import os
import re
import signal
import sys
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Option

from rtiod.cli.options import (
    Backend,
    Blur,
    Classes,
    MaxOutputSize,
    Model,
    Out,
    Precision,
    Threshold,
    UnnamedEvents,
    VehicleId,
    parse_byte_size,
)
from rtiod_runtime.errors import RtiodError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def serve(
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...",
            help="Videos, directories, camera numbers, streams, csi://N, GStreamer pipelines, or env:VARIABLE.",
        ),
    ] = None,
    model: Model = None,
    threshold: Threshold = None,
    classes: Classes = None,
    out: Out = None,
    video: Annotated[Path | None, Option(metavar="FILE.mp4", help="Save annotated video here.")] = None,
    events: Annotated[
        Path | None, Option(metavar="FILE", help="One record for each object: .jsonl, .csv or .geojson.")
    ] = None,
    mqtt: Annotated[str | None, Option(metavar="URL", help="Publish events and health to mqtt://host/topic.")] = None,
    unnamed_events: UnnamedEvents = False,
    fleet: Annotated[
        str | None, Option(metavar="URL", help="Exchange changes through mqtt://host/prefix. Needs RTIOD_FLEET_KEY.")
    ] = None,
    vehicle_id: VehicleId = None,
    blur: Blur = None,
    max_output_size: MaxOutputSize = None,
    gpx: Annotated[Path | None, Option(metavar="FILE", help="Locate events on this GPX track or NMEA log.")] = None,
    gpx_offset: Annotated[
        float, Option(min=-4e9, max=4e9, metavar="SECONDS", help="Added to the camera's clock to give the track's.")
    ] = 0,
    gpsd: Annotated[str | None, Option(metavar="HOST[:PORT]", help="Locate events with a running gpsd.")] = None,
    loop: Annotated[bool, Option("--loop", help="Start files again when they end.")] = False,
    realtime: Annotated[bool, Option("--realtime", help="Pace files like a camera, skipping frames.")] = False,
    stride: Annotated[int, Option(min=1, metavar="N", help="Process every Nth frame.")] = 1,
    time_scale: Annotated[
        float | None, Option(metavar="N", help="For a time-lapse: real seconds per second of video.")
    ] = None,
    zone: Annotated[
        list[str] | None,
        Option(
            metavar="POLYGON", help="Report only boxes centred in 'x,y x,y x,y', in pixels or fractions. Repeatable."
        ),
    ] = None,
    min_box_size: Annotated[
        float, Option(min=0, metavar="PIXELS", help="Report only boxes whose longer side is at least this.")
    ] = 0,
    port: Annotated[int | None, Option(min=0, max=65535, metavar="N", help="Serve the page and the API.")] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs RTIOD_TOKEN.")] = "127.0.0.1",
    read_only: Annotated[
        bool, Option("--read-only", help="Turn off the routes that teach or change the model.")
    ] = False,
    update_every: Annotated[str | None, Option(metavar="30m", help="Learn from the model directory's inbox.")] = None,
    update_minutes: Annotated[float | None, Option(min=0.001, help="As learn's --minutes.")] = None,
    keep_frames: Annotated[
        int, Option(min=0, max=2000, metavar="N", help="Keep N confident frames for replay, and N uncertain to label.")
    ] = 0,
    backend: Backend = "auto",
    precision: Precision = None,
) -> None:
    """Detect objects in streams, switching to each new model version.

    Example: rtiod serve drive.mp4 --loop --realtime --port 8000 --out detections.jsonl
    """
    stop = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    # A frame acquires the GIL dozens of times. Beside a busy thread, each acquisition waits this long.
    sys.setswitchinterval(0.0005)
    if vehicle_id is not None:
        os.environ["RTIOD_VEHICLE_ID"] = vehicle_id  # for the child processes that record changes
    from rtiod_runtime.serve import serve
    from rtiod_runtime.web.listener import Listener

    fleet_service = None
    if fleet is not None:
        from rtiod.continual.fleet_replica import open_replica
        from rtiod_runtime.fleet.service import FleetService
        from rtiod_runtime.model_store.directory import ModelDirectory

        replica = open_replica(ModelDirectory.open(model))
        fleet_service = FleetService(replica, fleet, vehicle_id, watch_vehicles=port is not None)
    serve(
        sources or (),
        model,
        threshold=threshold,
        classes=classes or (),
        backend=backend,
        precision=precision,
        out=out,
        video=video,
        events=events,
        mqtt=mqtt,
        unnamed_events=unnamed_events,
        gpx=gpx,
        gpx_offset=gpx_offset,
        gpsd=gpsd,
        vehicle_id=vehicle_id,
        fleet=fleet_service,
        blur_classes=blur or (),
        max_output_bytes=parse_byte_size(max_output_size),
        loop=loop,
        realtime=realtime,
        stride=stride,
        time_scale=time_scale,
        zones=zone or (),
        min_box_size=min_box_size,
        listener=None if port is None else Listener.open(host, port, read_only=read_only),
        update_seconds=_parse_period(update_every) if update_every else None,
        update_minutes=update_minutes,
        keep_frames=keep_frames,
        stop=stop,
    )


def _parse_period(period: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", period)
    if not match or not float(match[1]):
        raise RtiodError(f"--update-every {period} is not a period; write it as 90s, 30m, 6h or 1d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]
