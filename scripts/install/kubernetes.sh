#!/bin/bash
# Installs what tests/kubernetes/kube.sh needs, and prints the directory to add to PATH.
# Kubernetes and CoreDNS are those on PATH, else conda-forge's, else the projects' own releases.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/install/common.sh

kubernetes_version=1.34.3
coredns_version=1.12.1
prefix=$root/.cache/kubernetes
programs=(kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl coredns)
PATH=$PATH:$prefix/bin

from_conda_forge() {
    has micromamba || return
    say "installing Kubernetes and CoreDNS from conda-forge in ${prefix#"$root"/}"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        "kubernetes-"{server,client,node}"=${kubernetes_version%.*}" coredns
}

from_releases() {
    local program machine
    machine=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    need_packages ca-certificates curl
    mkdir -p "$prefix/bin"
    for program in "${programs[@]}"; do
        has "$program" && continue
        say "downloading $program to ${prefix#"$root"/}"
        if [ "$program" = coredns ]; then
            download "https://github.com/coredns/coredns/releases/download/v$coredns_version/coredns_${coredns_version}_linux_$machine.tgz" \
                "$prefix/coredns.tgz"
            tar -xzf "$prefix/coredns.tgz" -C "$prefix/bin" coredns
        else
            download "https://dl.k8s.io/release/v$kubernetes_version/bin/linux/$machine/$program" \
                "$prefix/bin/$program"
        fi
        chmod +x "$prefix/bin/$program"
    done
}

{
    need_lab_tools
    need_packages bind9-dnsutils binutils containernetworking-plugins jq libusrsctp-examples openssl
    # Debian's packages would displace those of an installed Docker.
    has runc || need_packages runc
    has containerd || install_daemon containerd containerd
    has etcd || install_daemon etcd etcd-server
    need_packages busybox-static
    has "${programs[@]}" || from_conda_forge || from_releases
} >&2
echo "$prefix/bin"
