"""The `rtiod` command. Commands import what they need when they run, so that help is instant."""

import errno
import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rtiod.cli import (
    calib,
    check,
    classes,
    demo,
    detect,
    doctor,
    eval,
    export,
    fleet,
    history,
    init,
    learn,
    merge,
    pack,
    protocol,
    rollback,
    serve,
    train,
)
from rtiod_runtime.errors import ExitStatus, RtiodError, describe_os_error, escape_unprintable
from rtiod_runtime.redaction import redact_address, redact_secrets

_COMMANDS_WITH_ADDRESSES = ("serve", "sync", "fleet")


class _RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:  # it quotes the value, as after `serve --port rtsp://...`
            error.message = redact_secrets(error.message)
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    help="A real-time object detector that learns new classes without forgetting the old ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"rtiod {version('rtiod')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


app.command()(demo.demo)
app.command()(init.init)
app.command()(train.train)
app.command()(learn.learn)
app.add_typer(classes.app, name="classes")
app.command()(pack.pack)
app.command()(merge.merge)
app.command()(fleet.sync)
app.add_typer(fleet.app, name="fleet")
app.command()(check.check)
app.command()(detect.detect)
app.command()(serve.serve)
app.command("eval")(eval.evaluate)
app.command()(export.export)
app.command()(history.history)
app.command()(rollback.rollback)
app.add_typer(calib.app, name="calib")
app.command()(doctor.doctor)
app.command()(protocol.protocol)


def main() -> None:
    # Idle BLAS threads would spin and compete with the inference threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable class name must not fail a finished `learn`
    try:
        _protect_secrets(sys.argv[1:])
        app(prog_name="rtiod")
    except RtiodError as error:
        _exit_with_error(str(error), error.exit_status)
    except ModuleNotFoundError as error:
        remedy = "run this command where rtiod is fully installed, and copy the model directory here"
        _exit_with_error(f"{error.name} is not installed, as on a box that only serves; {remedy}", ExitStatus.refused)
    except OSError as error:
        status = ExitStatus.try_again if error.errno == errno.ENOSPC else ExitStatus.refused
        _exit_with_error(describe_os_error(error), status)


def _protect_secrets(arguments: list[str]) -> None:
    """Remove passwords from the process list, and reject them where an error message would quote the argument."""
    if not any(character in argument for argument in arguments for character in ":!"):
        return
    from rtiod_runtime.utils.addresses import get_pipeline_name, may_contain_secret

    values = [argument.partition("=")[2] if argument.startswith("--") else argument for argument in arguments]
    replacements = {
        value: get_pipeline_name(value) or redact_address(value) for value in values if may_contain_secret(value)
    }
    if not replacements:
        return
    if arguments[0] not in _COMMANDS_WITH_ADDRESSES:
        address = next(iter(replacements.values()))
        raise RtiodError(f"{address} is not a file; only `rtiod serve`, `sync` and `fleet` take addresses")
    from setproctitle import setproctitle

    pairs = zip(arguments, values, strict=True)
    redacted = (argument.removesuffix(value) + replacements.get(value, value) for argument, value in pairs)
    setproctitle(" ".join(["rtiod", *redacted]))


def _exit_with_error(message: str, status: ExitStatus) -> None:
    print(f"Error: {escape_unprintable(redact_secrets(message))}", file=sys.stderr)
    sys.exit(status)
