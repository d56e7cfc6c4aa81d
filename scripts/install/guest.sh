#!/bin/bash
# Installs QEMU, and prepares Debian's kernel for tests/rig/guest.py in .cache/guest.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/install/common.sh

cache=$root/.cache/guest
modules=(virtio_pci virtio_console virtio_net 9pnet_virtio 9p veth bridge 8021q sctp
    ipip sit ip6_tunnel ip_gre ip6_gre fou fou6 igb vfio_pci vfio_iommu_type1 ipvlan
    nf_tables nft_chain_nat nft_nat nft_ct nft_socket)

# Beside a qemu-utils from backports, apt would remove that to install the release's own QEMU.
install_qemu() {
    if [[ $(dpkg-query -Wf '${Version}' qemu-utils 2>/dev/null) != *~bpo* ]]; then
        need_packages qemu-system-x86
        return
    fi
    local suite sources=/etc/apt/sources.list.d
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports
    say "installing qemu-system-x86 from $suite"
    if ! grep -rqs "^[^#]*$suite" /etc/apt/sources.list "$sources"; then
        awk -v RS= 'NR == 1' "$sources/debian.sources" | sed "s/^Suites:.*/Suites: $suite/" |
            as_root tee "$sources/backports.sources" >/dev/null
    fi
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install -y --no-install-recommends -t "$suite" qemu-system-x86 >/dev/null
}

need_lab_tools
command -v qemu-system-x86_64 >/dev/null || install_qemu
cmp -s scripts/install/guest.sh "$cache/recipe" && exit

say "unpacking a kernel for the guest in ${cache#"$root"/}"
need_packages cpio kmod
rm -rf "$cache"
mkdir -p "$cache/build/initrd/host"
cd "$cache/build"

fetch_kernel() {
    local image
    image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    [[ $image ]] && apt-get -qq -o APT::Sandbox::User=root download busybox-static "$image"
}
fetch_kernel || { as_root apt-get -qq update && fetch_kernel; }
for package in ./*.deb; do
    dpkg -x "$package" files
done
[[ -d files/lib ]] || ln -s usr/lib files/lib
version=$(ls files/lib/modules)
depmod -b files "$version"

cp "$(find files -type f -name busybox -executable)" initrd/
modprobe -d files -S "$version" -a --show-depends "${modules[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
    while read -r module; do
        cp "$module" initrd/
        basename "$module"
    done >initrd/modules

# The guest's root is the host's, read-only. The kernel passes on what follows `--` on its line.
cat >initrd/init <<'INIT'
#!/busybox sh
for module in $(/busybox cat /modules); do /busybox insmod "/$module"; done
set -e
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t tmpfs run /host/run
exec /busybox chroot /host "$@"
INIT
chmod +x initrd/init
(cd initrd && find . | cpio --quiet -o -H newc) >../initrd
cp files/boot/vmlinuz-* ../kernel
cd "$root"
rm -rf "$cache/build"
cp scripts/install/guest.sh "$cache/recipe"
