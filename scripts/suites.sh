# shellcheck shell=bash disable=SC2034,SC2154
# Sourced by the test scripts, after install/common.sh. A suite that fails doesn't stop the others.

# Always the whole workspace: fewer packages would rebuild the dependencies with other features.
cargo_test=(cargo test --locked --workspace --no-fail-fast --quiet)
pytest=("$venv/bin/python" -B -m pytest -q -p no:cacheprovider)
# These need a release build, which is not quick.
instructions=tests/offline/test_instructions.py
failed=()

suite() { # NAME COMMAND...
    local name=$1 start=$SECONDS
    say "$name"
    "${@:2}" || failed+=("$name")
    say "$name took $((SECONDS - start)) s"
}

conclude() {
    if ((${#failed[@]})); then
        printf 'failed: %s\n' "${failed[@]}" >&2
        exit 1
    fi
}
