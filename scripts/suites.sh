# shellcheck shell=bash disable=SC2034,SC2154
# Sourced by the test scripts, after install/common.sh and once `extent` holds their option.
# A suite that fails doesn't stop the others.

# Always the whole workspace: fewer packages would rebuild the dependencies with other features.
cargo_test=(cargo test --locked --workspace --no-fail-fast --quiet)
pytest=("$venv/bin/python" -B -m pytest -q -p no:cacheprovider)
slow_too=()
if [[ $extent == --full ]]; then
    slow_too=(--include-ignored)
else
    pytest+=(-m "not full")
fi
# These need a release build, which is not quick.
instructions=tests/offline/test_instructions.py
# By file, so that no fixture is made twice.
offline=("${pytest[@]}" -n auto --dist loadfile tests/offline --ignore "$instructions")
install=tests/kubernetes/test_install.py
emulated=(tests/live/test_{guest,high_availability,signalling,vfio}.py)

failed=()
declare -A names=() logs=()

suite() { # NAME COMMAND...
    local name=$1 start=$SECONDS
    say "$name"
    "${@:2}" || failed+=("$name")
    say "$name took $((SECONDS - start)) s"
}

# Starts a command in the background. `gather` waits for it and prints its output.
beside() { # NAME COMMAND...
    local log
    log=$(mktemp)
    # The shell would have it ignore Ctrl-C.
    env --default-signal=INT "${@:2}" >"$log" 2>&1 </dev/null &
    names[$!]=$1 logs[$!]=$log
    # Ctrl-C doesn't reach one that has a session of its own.
    trap 'for job in "${!names[@]}"; do kill -- "-$job" 2>/dev/null || true; done' EXIT
}

# For `beside`: runs a command on the CPU time that the rest leaves. The kernel may share the CPUs
# between sessions, so it gets one of its own, whose priority is lowered too.
in_spare_time=(setsid nice sh -c '{ echo 10 >/proc/self/autogroup; } 2>/dev/null; exec "$@"' -)

gather() {
    local job
    for job in "${!names[@]}"; do
        wait "$job" || failed+=("${names[$job]}")
        cat "${logs[$job]}"
        rm "${logs[$job]}"
        unset "names[$job]"
    done
}

conclude() {
    if ((${#failed[@]})); then
        printf 'failed: %s\n' "${failed[@]}" >&2
        exit 1
    fi
}
