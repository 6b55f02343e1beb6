"""`rtiod demo`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod.cli.tables import print_table


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The directory for images and videos.")] = Path("rtiod-demo"),
    minutes: Annotated[float | None, Option(min=0.001, help="As learn's --minutes.")] = None,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="For the page. [default: any free one]")] = 0,
) -> None:
    """Watch a vehicle learn two signs and pass them to a second vehicle; then teach it a third.

    It needs no network, broker or data, and leaves your own model alone. At a terminal, it opens the page in a browser.

    Example: rtiod demo
    """
    from rtiod.demo.scenario import IMAGE_FILENAME, VIDEO_FILENAME, run_demo

    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    with run_demo(out, minutes, port, interactive=at_terminal) as counts:
        print_table(("Class", "In view", "Found before", "Found after"), (each[:4] for each in counts))
        for each in counts:
            if each.second_vehicle and not each.before:
                print(f"van-2, untaught, found {each.name} in {each.second_vehicle} of {each.in_view} frames.")
        print(f"Look at {out / IMAGE_FILENAME} and {out / VIDEO_FILENAME}.")
        if at_terminal:
            input("Your turn: teach the campsite sign in the page. The stream goes on until you press Enter. ")
