"""import-linter can require exhaustive layers only within one package, and the top-level contract spans four."""

import pkgutil
from pathlib import Path

import tomli

import rtiod
from support import ROOT


def test_layers_contract_covers_every_shipped_package():
    tools = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]
    (layers,) = (contract["layers"] for contract in tools["importlinter"]["contracts"] if contract["name"] == "Layers")
    packages = {Path(package).name for package in tools["hatch"]["build"]["targets"]["wheel"]["packages"]}
    assert packages == set(tools["importlinter"]["root_packages"])
    expected = packages | {module.name for module in pkgutil.iter_modules(rtiod.__path__, "rtiod.")}
    assert {module for layer in layers for module in layer.split(" | ")} == expected - {"rtiod", "rtiod.__main__"}
