"""`rtiod protocol`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod.cli.options import Data, Seed, parse_size
from rtiod.cli.tables import print_table
from rtiod.cli.train import BatchSize, Compile, Flip, InputSize
from rtiod.experiments.recipes import MAIN_RECIPES, RECIPES


def protocol(
    data: Data,
    phases: Annotated[str, Option(metavar="70+10|40+10x4", help="The number of classes in each phase.")],
    out: Annotated[Path, Option(metavar="DIR", help="For checkpoints, results and the plot.")],
    test: Annotated[Path | None, Option(metavar="FILE", help="[default: the last fifth of the images]")] = None,
    recipe: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Repeatable: {', '.join(RECIPES)}. [default: the first {len(MAIN_RECIPES)}]"),
    ] = None,
    preset: Annotated[str, Option(metavar="small|general|tiny|r18|r50", help="As for `rtiod train`.")] = "small",
    base_minutes: Annotated[float, Option(help="For the first phase.")] = 12,
    phase_minutes: Annotated[float, Option(help="For each later phase.")] = 3,
    base_steps: Annotated[int | None, Option(min=1, metavar="N", help="Instead of --base-minutes.")] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Instead of --phase-minutes.")] = None,
    joint_steps: Annotated[int | None, Option(min=1, metavar="N", help="[default: the sum of all phases]")] = None,
    models_from: Annotated[
        Path | None, Option(metavar="DIR", help="Take the first-phase and joint models of this earlier run.")
    ] = None,
    shuffle: Annotated[int | None, Option(metavar="SEED", min=0, help="Shuffle the order of the classes.")] = None,
    most_frequent: Annotated[
        bool, Option("--most-frequent", help="Keep only as many classes as the phases need, the largest first.")
    ] = False,
    size: InputSize = None,
    batch_size: BatchSize = None,
    flip: Flip = False,
    seed: Seed = 0,
    compile: Compile = False,
) -> None:
    """Compare incremental-learning recipes. Repeat the command to resume.

    Example: rtiod protocol --data train.json --test val.json --phases 70+10 --out runs/70-10
    """
    input_size = parse_size(size) if size else None
    from rtiod.experiments.protocol import Protocol
    from rtiod.experiments.runner import load_datasets, run_protocol
    from rtiod.experiments.splits import parse_phase_sizes
    from rtiod.training.loop import Budget

    later_phases = len(parse_phase_sizes(phases)) - 1
    total_steps = base_steps + later_phases * steps if base_steps and steps else base_steps
    settings = Protocol(
        phases,
        preset,
        Budget.from_minutes(base_minutes, base_steps),
        Budget.from_minutes(phase_minutes, steps),
        Budget.from_minutes(base_minutes + later_phases * phase_minutes, joint_steps or total_steps),
        seed,
        input_size,
        batch_size,
        flip,
        compile,
    )
    datasets = load_datasets(data, test, phases, shuffle, most_frequent)
    rows = [
        (row.recipe, row.old, row.new, row.all, row.gap, row.forgetting, row.instability and f"{row.instability:.2f}")
        for row in run_protocol(*datasets, settings, recipe or MAIN_RECIPES, out, models_from)
    ]
    print_table(("Recipe", "Old AP", "New AP", "All AP", "Gap", "Forgetting", "Instability"), rows)
