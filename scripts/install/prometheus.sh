#!/bin/bash
# Installs Prometheus and promtool unless they are on PATH, and prints the directory to add to PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/install/common.sh

prefix=$root/.cache/prometheus
PATH=$PATH:$prefix/usr/bin

# Debian's packages are only unpacked: installed, they would start a server at every boot.
unpack() {
    local package
    say "unpacking Prometheus in ${prefix#"$root"/}"
    mkdir -p "$prefix"
    cd "$prefix"
    as_root apt-get -qq update
    # Since Debian 13, promtool is a package of its own.
    for package in prometheus promtool; do
        has "$package" && continue
        apt-get -qq download "$package"
        dpkg-deb --extract "$package"_*.deb .
        rm "$package"_*.deb
    done
}

{ has prometheus promtool || unpack; } >&2
echo "$prefix/usr/bin"
