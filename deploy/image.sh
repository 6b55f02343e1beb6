#!/bin/sh
# Turns a base image into rtiod's: image.sh cpu|gpu|jetson [TORCH]
set -eu
here=$(dirname "$0")

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3-venv \
  libfribidi0 gstreamer1.0-plugins-base gstreamer1.0-plugins-good
[ "$1" != jetson ] || sh "$here/jetson-torch-libraries.sh"
rm -rf /var/lib/apt/lists/*

target=$1
shift
PIP_NO_CACHE_DIR=1 sh "$here/install.sh" "$target" /opt/rtiod "$@"
cp "$here/healthcheck.py" /opt/rtiod/
# Devices keep the host's group numbers, and render has no fixed one.
groupadd --system --force render
[ -z "${RENDER_GID:-}" ] || groupmod --non-unique --gid "$RENDER_GID" render
useradd --system --create-home --groups video,render rtiod
install --directory --owner rtiod /data
