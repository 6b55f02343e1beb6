"""Installation from a wheel, and the documentation's commands and links."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest
import typer

from rtiod.cli import app
from rtiod.demo import scenario
from rtiod.demo.comparison import ClassCounts
from rtiod_runtime.errors import RtiodError
from support import ROOT, read_directory_contents, run_failing

PAGES = (ROOT / "README.md", *ROOT.glob("docs/*.md"))


def install_isolated(source, directory):
    """Build a wheel of `source` and install it in `directory`. Return a runner that cannot see the checkout."""
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", directory, source], check=True
    )
    # -S skips the checkout's editable install; the dependencies come through the path.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join((str(directory), sysconfig.get_path("purelib")))}

    def run(*arguments):
        command = [sys.executable, "-S", directory / "bin/rtiod", *map(str, arguments)]
        return subprocess.check_output(command, cwd=directory.parent, env=environment, text=True)

    return run


def test_demo_from_wheel_learns_new_signs(tmp_path):
    # A git URL also reveals a packaged file that is ignored, but has none of a developer's uncommitted changes.
    source = f"git+{ROOT.as_uri()}" if os.environ.get("CI") and (ROOT / ".git").exists() else ROOT
    output = install_isolated(source, tmp_path / "site")("demo")
    rows = {name: list(map(int, counts.split())) for name, counts in re.findall(r"(\w.*?) {2,}([\d ]+)\n", output)}
    for name in ("flood", "charging point"):
        in_view, before, after = rows[name]
        assert before == 0
        assert after >= 0.8 * in_view
    in_view, before, after = rows["stop"]
    assert after == before >= 0.8 * in_view
    assert rows["campsite"][1:] == [0, 0]
    assert (tmp_path / "rtiod-demo/before-after.jpg").stat().st_size > 10_000


def test_demo_missed_sign_fails(tmp_path):
    with pytest.raises(RtiodError, match="'flood' was found in 3 of 30"):
        scenario.describe_success(
            [ClassCounts("charging point", 30, 0, 30, 30), ClassCounts("flood", 30, 0, 3, 3)], tmp_path
        )


@pytest.mark.parametrize("name", ["signs.json", "signs/00000.jpg"])
def test_demo_user_files_are_kept(name, labels, tmp_path):
    (tmp_path / "signs").mkdir()
    shutil.copy(labels, tmp_path / name)
    before = read_directory_contents(tmp_path)
    assert "the demo's" in run_failing("demo", "--out", tmp_path)
    assert read_directory_contents(tmp_path) == before


def iterate_commands(command, path=()):
    """Yield (path, command) pairs, including groups such as `rtiod classes` that run without a subcommand."""
    if getattr(command, "invoke_without_command", True) and path:
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from iterate_commands(child, (*path, name))


def test_documented_commands_parse():
    commands = dict(iterate_commands(typer.main.get_command(app)))
    blocks = [block for page in PAGES for block in page.read_text().split("```")[1::2]]
    lines = re.findall(r"^rtiod (\w[^#\n]+)", "".join(blocks).replace("\\\n", " "), re.MULTILINE)
    lines += [re.search(r"Example: rtiod (.+)", command.help)[1] for command in commands.values()]
    assert len(lines) > len(commands)
    for words in map(shlex.split, lines):
        path = max((path for path in commands if tuple(words[: len(path)]) == path), key=len)
        commands[path].make_context(path[-1], words[len(path) :])


def test_documentation_links_resolve():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                    page.name
                )
