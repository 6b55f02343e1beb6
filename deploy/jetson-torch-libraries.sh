#!/bin/sh
# Installs the system libraries that NVIDIA's torch wheels for JetPack 6 link against. Run it as root.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install --yes --no-install-recommends ca-certificates libopenblas-dev wget
ldconfig -p | grep -q 'libcusparseLt\.so\.0' && exit 0

keyring=$(mktemp)
trap 'rm -f "$keyring"' EXIT
wget --output-document "$keyring" \
  https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2204/arm64/cuda-keyring_1.1-1_all.deb
dpkg --install "$keyring"
apt-get update
apt-get install --yes --no-install-recommends libcusparselt0 libcusparselt-dev
