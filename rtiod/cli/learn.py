"""`rtiod learn`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod.cli.options import Background, Images, Json, Model, Seed, Tree
from rtiod.cli.reports import print_update
from rtiod.continual.methods import DEFAULT_METHODS, Method, Mode

_MODE_HELP = "instant (or quick) trains no network; branch trains a second head; full trains longest, for large sets."


def learn(
    new_classes: Annotated[
        Path | None, Option(metavar="PATH", help="Labels, or images that each show one object.")
    ] = None,
    model: Model = None,
    mode: Annotated[Mode, Option(help=_MODE_HELP)] = Mode.quick,
    negatives: Annotated[
        Path | None, Option(metavar="PATH", help="Frames or a video without the object, or labels of false alarms.")
    ] = None,
    check: Annotated[Path | None, Option(metavar="FILE", help="Labels that no update may harm. Remembered.")] = None,
    partial: Annotated[
        bool, Option("--partial", help="The images may hold unlabelled objects of the classes.")
    ] = False,
    minutes: Annotated[
        float | None, Option(help="A time limit, all included. [default: a fixed amount of work]")
    ] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Training steps, for branch and full.")] = None,
    images: Images = None,
    background: Background = False,
    add: Annotated[list[Method] | None, Option("--with", help="Switch a method on. Repeatable.")] = None,
    remove: Annotated[list[Method] | None, Option("--without", metavar="METHOD", help="Switch one off.")] = None,
    tree: Tree = None,
    replay_per_class: Annotated[
        int | None, Option(min=0, metavar="N", help="Replay crops to keep per class. Remembered. [default: 64]")
    ] = None,
    keep_versions: Annotated[
        int | None, Option(min=1, metavar="N", help="Older updates are removed. Remembered. [default: 20]")
    ] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Teach new classes, correct known ones, or remove false alarms.

    Example: rtiod learn --new-classes signs.json
    """
    from rtiod.continual.learn import learn

    print_update(
        lambda: learn(
            new_classes,
            model,
            mode,
            minutes,
            negatives=negatives,
            check=check,
            partial=partial,
            steps=steps,
            images=images,
            methods=DEFAULT_METHODS[mode].union(add or ()).difference(remove or ()),
            tree=tree,
            replay_per_class=replay_per_class,
            keep_versions=keep_versions,
            seed=seed,
            background=background,
        ),
        as_json,
    )
