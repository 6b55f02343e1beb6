"""Each target of deploy/install.sh. Those for other machines are resolved, which fetches only metadata."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from requirements import NOT_FOR_SERVING, list_requirements
from support import ROOT, parse_json_lines
from teaching import write_sign

FIRST_CUDA_13_ONNXRUNTIME = Version("1.27")


def resolve_versions(lines, python, machine):
    """Return every package's version. TensorRT is a source package, so its bindings are resolved instead."""
    lines = [re.sub(r"^tensorrt-cu\d+", r"\g<0>-bindings", line) for line in lines]
    glibc = "2_35" if python == "3.10" else "2_39"  # Ubuntu 22.04 and 24.04
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
    command += ["--only-binary=:all:", "--no-python-downloads", f"--python={sys.executable}"]
    command += [f"--python-version={python}", f"--python-platform={machine}-manylinux_{glibc}"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name: Version(version) for name, version in (line.split("==") for line in result.stdout.split())}


@pytest.mark.parametrize(("python", "cuda"), [("3.10", 12), ("3.12", 13)], ids=["JetPack 6", "JetPack 7"])
def test_jetson_requirements_exclude_jetpack_libraries(python, cuda):
    packages = resolve_versions(list_requirements("jetson", cuda), python, "aarch64")
    assert not [name for name in packages if name.startswith(("nvidia", "cuda-toolkit", "opencv", "tensorrt"))]
    assert (packages["cuda-bindings"].major, packages["numpy"].major) == (cuda, 1)
    assert {"torch", "onnxruntime"} <= packages.keys()


@pytest.mark.parametrize(
    ("python", "driver", "cuda"), [("3.10", 12, 12), ("3.10", 13, 12), ("3.12", 12, 12), ("3.12", 13, 13)]
)
def test_gpu_requirements_share_one_cuda_version(python, driver, cuda):
    packages = resolve_versions(list_requirements("gpu", driver), python, "x86_64")
    majors = {int(match[1]) for name in packages if (match := re.search(r"-cu(\d+)", name))}
    majors |= {packages[name].major for name in ("cuda-bindings", "nvidia-cuda-nvrtc") if name in packages}
    majors.add(12 if packages["onnxruntime-gpu"] < FIRST_CUDA_13_ONNXRUNTIME else 13)
    assert majors == {cuda}
    assert {f"nvidia-cudnn-cu{cuda}", f"tensorrt-cu{cuda}-bindings"} <= packages.keys()


def test_serve_requirements_exclude_training_libraries():
    packages = resolve_versions(list_requirements("serve"), "3.10", "aarch64")
    assert "onnxruntime" in packages
    assert not packages.keys() & NOT_FOR_SERVING
    assert {Requirement(line).name for line in list_requirements("cpu")} > NOT_FOR_SERVING


def test_serve_target_without_training_libraries_serves_and_learns(model, video, tmp_path):
    absent = [
        module
        for module, names in packages_distributions().items()
        if NOT_FOR_SERVING & set(map(canonicalize_name, names))
    ]
    assert {"torch", "faster_coco_eval"} <= set(absent)
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from rtiod.cli import main; main()"

    def run(*arguments):
        command = [sys.executable, "-c", program, *arguments, "--model", model]
        return subprocess.run(command, capture_output=True, text=True)

    served = run("serve", video, "--port", "0")
    assert served.returncode == 0, served.stderr
    assert parse_json_lines(served.stdout)[0]["detections"]
    taught = run("learn", "--new-classes", write_sign(tmp_path / "flood.json", "flood"), "--mode", "instant")
    assert taught.returncode == 0, taught.stderr
    export_result = run("export", "--precision", "fp32")
    assert re.fullmatch(r"Error: .*not installed.*\n", export_result.stderr)


def run_installer_with_fakes(directory, *arguments, has_torch=False, torch_imports=True):
    """Return the calls to pip and the requirements, in a shell whose nvcc is for CUDA 12.6."""
    programs = {
        "nvcc": "print('Cuda compilation tools, release 12.6, V12.6.68')",
        "python3": f"""
import json, os, sys
arguments = sys.argv[1:]
if arguments[:2] == ["-m", "venv"]:
    os.makedirs(arguments[-1] + "/bin")
    os.symlink(sys.argv[0], arguments[-1] + "/bin/python")
elif arguments[:3] == ["-m", "pip", "show"]:
    sys.exit({not has_torch})
elif arguments[0] == "-c":
    sys.exit({not torch_imports})
elif arguments[:2] == ["-m", "pip"]:
    print(json.dumps({{"arguments": arguments, "environment": dict(os.environ)}}))
else:
    os.execv(sys.executable, [sys.executable, *arguments])
""",
    }
    for name, text in programs.items():
        (directory / name).write_text(f"#!{sys.executable}\n{text}")
        (directory / name).chmod(0o755)
    command = ["sh", ROOT / "deploy/install.sh", arguments[0], directory / "venv", *arguments[1:]]
    output = subprocess.check_output(
        command, env={"PATH": f"{directory}:{os.defpath}"}, text=True, stderr=subprocess.PIPE
    )
    return list(map(json.loads, output.splitlines())), (directory / "venv/requirements.txt").read_text().splitlines()


def test_gpu_install_follows_toolkit_version(tmp_path):
    calls, requirement_lines = run_installer_with_fakes(tmp_path, "gpu")
    assert requirement_lines == list_requirements("gpu", 12)
    assert "/usr/local/cuda/bin" in calls[-2]["environment"]["PATH"].split(":")


@pytest.mark.parametrize("has_torch", [True, False])
def test_jetson_install_keeps_system_torch(has_torch, tmp_path):
    calls, requirement_lines = run_installer_with_fakes(tmp_path, "jetson", has_torch=has_torch)
    assert any(line.startswith("torch") for line in requirement_lines) != has_torch
    assert all(call["environment"]["PYTHONNOUSERSITE"] == "1" for call in calls)


def test_jetson_install_unimportable_torch_fails_with_remedy(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as error:
        run_installer_with_fakes(tmp_path, "jetson", has_torch=True, torch_imports=False)
    assert (ROOT / re.search(r"sudo sh (\S+);", error.value.stderr)[1]).is_file()


def test_lock_pins_every_declared_dependency():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = {pin.name: str(pin.specifier)[2:] for pin in pins if not pin.marker or pin.marker.evaluate()}
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        if not requirement.marker or requirement.marker.evaluate():
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier
