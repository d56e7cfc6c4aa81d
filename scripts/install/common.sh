# shellcheck shell=bash
# Sourced by the scripts. Each function installs only what is missing, and says so.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
venv=$root/.cache/venv
given_binaries=${SIDELANE_BIN:-}
export SIDELANE_BIN=${SIDELANE_BIN:-${CARGO_TARGET_DIR:-$root/target}/debug}
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

say() {
    echo "==> $*" >&2
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo --preserve-env=SIDELANE_BIN,SIDELANE_SHARED env "PATH=$PATH" "$@"
    else
        echo "error: \`$*\` needs root, and there is no sudo; run this script as root" >&2
        return 1
    fi
}

has() {
    local program
    for program; do command -v "$program" >/dev/null || return; done
}

# Downloads a file, and checks it against the digest that is published beside it.
download() { # URL FILE
    curl --proto '=https' -fsSL -o "$2.part" "$1"
    echo "$(curl --proto '=https' -fsSL "$1.sha256" | cut -c-64)  $2.part" | sha256sum --check --quiet
    mv "$2.part" "$2"
}

need_packages() {
    if ! command -v dpkg-query >/dev/null; then
        say "not Debian: assuming that the equivalents of these are installed: $*"
        return
    fi
    local package missing=()
    for package; do
        if [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian starts a package's daemon, now and at every boot. The rig runs its own.
install_daemon() { # UNIT PACKAGE
    need_packages "$2"
    if [ -d /run/systemd/system ]; then
        say "turning off the $1 service that came with it"
        as_root systemctl disable --quiet --now "$1"
    fi
}

# Debian's own Rust is too old.
need_rust() {
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    found=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
    if printf '%s\n' "$wanted" "${found:-0}" | sort -VC; then
        return
    fi
    say "installing Rust $wanted with rustup"
    if ! command -v rustup >/dev/null; then
        need_packages ca-certificates curl
        curl --proto '=https' -fsS https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --profile minimal --default-toolchain "$wanted"
    fi
    PATH=$HOME/.cargo/bin:$PATH
    rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$wanted
}

need_build_tools() {
    need_packages gcc libc6-dev pkg-config libclang-dev libdpdk-dev libpcap-dev
    need_rust
}

# Makes a debug build, unless SIDELANE_BIN names another.
need_programs() { # PACKAGE...
    if [[ -n $given_binaries ]]; then
        say "using the programs in $given_binaries"
        return
    fi
    need_build_tools
    say "building $*"
    cargo build --locked "${@/#/--package=}"
}

need_lab_tools() {
    need_packages python3 iproute2
}

need_python_tools() {
    local requirements=$root/tests/requirements.txt
    cmp -s "$requirements" "$venv/requirements.txt" && return
    need_packages python3 python3-venv
    say "installing the Python test tools in ${venv#"$root"/}"
    python3 -m venv "$venv"
    "$venv/bin/pip" install -q --disable-pip-version-check -r "$requirements"
    cp "$requirements" "$venv/requirements.txt"
}
