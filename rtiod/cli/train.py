"""`rtiod train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rtiod.cli.options import Data, Images, Seed, Tree, parse_size

InputSize = Annotated[str | None, Option(metavar="WxH", help="Input size. [default: the images' aspect ratio]")]
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="[default: by the device's memory, up to 16]")]
Flip = Annotated[bool, Option("--flip", help="Flip images horizontally, if no class depends on left and right.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile. Needs Triton on a GPU, else a C++ compiler.")]


def train(
    data: Data,
    model: Annotated[Path, Option(metavar="DIR", help="The model directory, created if missing.")],
    preset: Annotated[
        str | None,
        Option(
            metavar="small|general|tiny|r18|r50",
            help="small and general suit CPUs; the others, GPUs. [default: small or general, by the objects' sizes]",
        ),
    ] = None,
    minutes: Annotated[float, Option(help="Training time. Initialization and export add some seconds.")] = 12,
    images: Images = None,
    steps: Annotated[int | None, Option(help="A number of steps instead, for a reproducible run.")] = None,
    size: InputSize = None,
    flip: Flip = False,
    hierarchy: Annotated[bool, Option("--hierarchy", help="Add Hier-DETR's loss.")] = False,
    prior_queries: Annotated[
        bool, Option("--prior-queries", help="Select queries by prototypes, as FAS does.")
    ] = False,
    tree: Tree = None,
    replay_per_class: Annotated[
        int | None, Option(min=0, help="Crops of each class to keep for later updates. [default: as stored, or 64]")
    ] = None,
    seed: Seed = 0,
    batch_size: BatchSize = None,
    compile: Compile = False,
) -> None:
    """Train a model from an ImageNet backbone. Repeat the command to resume.

    Example: rtiod train --data train.json --model signs --minutes 12
    """
    input_size = parse_size(size) if size else None
    from rtiod.continual.base_phase import train

    version = train(
        data,
        model,
        preset,
        minutes,
        images=images,
        steps=steps,
        size=input_size,
        flip=flip,
        hierarchy=hierarchy,
        prior_queries=prior_queries,
        tree=tree,
        replay_per_class=replay_per_class,
        seed=seed,
        batch_size=batch_size,
        compile=compile,
    )
    if version:
        print(f"Version {version.number} of {model} is current, with {len(version.manifest.classes)} classes.")
