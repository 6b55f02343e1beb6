#!/bin/sh
# Installs rtiod into a virtual environment: install.sh serve|cpu|gpu|jetson DIRECTORY [TORCH]
set -eu
case ${1:-}:${2:+directory} in
serve:directory | cpu:directory | gpu:directory | jetson:directory) target=$1 directory=$2 ;;
*)
  echo "Give serve, cpu, gpu or jetson, and then a directory." >&2
  exit 2
  ;;
esac
source=$(cd "$(dirname "$0")/.." && pwd)
pip() { "$directory/bin/python" -m pip install --no-warn-conflicts "$@"; }
# Packages under ~/.local would count as installed, but the service's user cannot see them.
export PYTHONNOUSERSITE=1

cuda="" shared=""
if [ "$target" = gpu ] || [ "$target" = jetson ]; then
  # sudo leaves the toolkit out of the PATH.
  export PATH="$PATH:/usr/local/cuda/bin"
  cuda=$(nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p')
  [ -n "$cuda" ] || cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
  if [ "${cuda:-0}" -lt 12 ]; then
    echo "Neither nvcc nor nvidia-smi reports CUDA 12 or later; install the driver, or on a Jetson nvidia-jetpack." >&2
    exit 1
  fi
fi
# JetPack's TensorRT and OpenCV stay in use.
[ "$target" != jetson ] || shared=--system-site-packages
"${PYTHON:-python3}" -m venv $shared "$directory"

list=$directory/requirements.txt
pip packaging tomli
"$directory/bin/python" "$source/deploy/requirements.py" "$target" $cuda >"$list"
case $target in
cpu)
  # PyPI's own torch brings several gigabytes of CUDA libraries.
  grep '^torch=' "$source/constraints.txt" | pip --requirement /dev/stdin \
    --index-url "${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}"
  ;;
jetson)
  [ $# -lt 3 ] || pip "$3" "numpy<2"
  if "$directory/bin/python" -m pip show --quiet torch 2>/dev/null; then
    # NVIDIA's wheel links against system libraries that neither pip nor JetPack installs.
    if ! "$directory/bin/python" -c "import torch"; then
      echo "torch is installed but cannot be imported. If a library is missing, install OpenBLAS and cuSPARSELt" >&2
      echo "with: sudo sh $source/deploy/jetson-torch-libraries.sh; then run this script again." >&2
      exit 1
    fi
    sed -i '/^torch/d' "$list"
  else
    echo "No torch for this board was given, so learn will use the CPU. Serving uses the GPU either way." >&2
  fi
  ;;
esac
pip --requirement "$list"
pip --no-deps "$source"
# These may come from the system, so pip has not checked them against the installed NumPy.
[ "$target" != jetson ] || "$directory/bin/python" -c "import cv2, torch"
