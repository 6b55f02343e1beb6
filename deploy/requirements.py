"""Prints what install.sh installs beside rtiod: requirements.py serve|cpu|gpu|jetson [CUDA_MAJOR]

Each list is pyproject.toml's, minus the packages that the target does not use or already has.
"""

import sys
from pathlib import Path

import tomli
from packaging.requirements import Requirement

# What only training, exporting and measuring import. An instant update needs none of them.
NOT_FOR_SERVING = {"faster-coco-eval", "huggingface-hub", "matplotlib", "onnx", "torch"}
_GPU_DEPENDENT = {"cuda-bindings", "onnxruntime", "onnxruntime-gpu"}


def list_requirements(target: str, cuda: int = 0) -> list[str]:
    project = tomli.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    declared, extras = project["dependencies"], project["optional-dependencies"]
    if target == "gpu":
        return declared + extras["tensorrt-cu12" if cuda == 12 else "tensorrt"]

    def exclude(names: set[str]) -> list[str]:
        return [line for line in declared if Requirement(line).name not in names]

    cpu_onnxruntime = next(line.partition(";")[0] for line in declared if Requirement(line).name == "onnxruntime")
    if target == "jetson":
        return [
            *exclude({*_GPU_DEPENDENT, "opencv-python-headless", "torch"}),
            cpu_onnxruntime,
            "numpy<2",  # JetPack's OpenCV and torch are built against it
            f"cuda-bindings=={cuda}.*",
            # Later releases on PyPI bring CUDA libraries for servers, which would hide JetPack's.
            "torch>=2.5,<2.11",
        ]
    return [*exclude(_GPU_DEPENDENT | (NOT_FOR_SERVING if target == "serve" else set())), cpu_onnxruntime]


if __name__ == "__main__":
    print(*list_requirements(sys.argv[1], *map(int, sys.argv[2:])), sep="\n")
