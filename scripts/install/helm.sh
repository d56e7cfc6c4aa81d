#!/bin/bash
# Installs Helm unless it is on PATH, and prints the directory to add to PATH.
# It is conda-forge's, else the project's own release.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/install/common.sh

version=4.2.0
prefix=$root/.cache/helm
PATH=$PATH:$prefix/bin

from_conda_forge() {
    has micromamba || return
    say "installing Helm from conda-forge in ${prefix#"$root"/}"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        "kubernetes-helm=${version%.*}"
}

from_release() {
    local platform
    platform=linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    need_packages ca-certificates curl
    say "downloading Helm to ${prefix#"$root"/}"
    mkdir -p "$prefix/bin"
    download "https://get.helm.sh/helm-v$version-$platform.tar.gz" "$prefix/helm.tar.gz"
    tar -xzf "$prefix/helm.tar.gz" -C "$prefix/bin" --strip-components 1 "$platform/helm"
}

{ has helm || from_conda_forge || from_release; } >&2
echo "$prefix/bin"
