# shellcheck shell=bash
# Sourced by the other scripts. `prepare VENV PIP_ARGUMENTS...` creates VENV and installs into it, unless it is current.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
    local venv=$root/$1 stamp
    shift
    stamp=$venv/.prepared-$( (echo "$@"; cat "$root/pyproject.toml" "$root"/tests/*.txt "$root"/tests/clients/*.txt) | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    echo "Installing into $venv ..." >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    (cd "$root" && "$venv/bin/pip" install -q --disable-pip-version-check "$@" >&2)
    touch "$stamp"
}

# `prepare_for_tests EXTRAS` sets `venv`: the rig's if TRTLLM_SRC is set, and at the container's versions in any case.
prepare_for_tests() {
    venv=.venv
    if [ -n "${TRTLLM_SRC:-}" ]; then
        venv=.venv-rig
        [ -e "$root/$venv/share/tokenizer" ] || "$root/tests/rig/make-venv" "$root/$venv"
    fi
    prepare $venv -e ".[$1]" -c tests/container-pins.txt
    # Compiling a grammar needs none of xgrammar's dependencies, which include torch and triton.
    prepare $venv --no-deps xgrammar -c tests/container-pins.txt
    "$root/$venv/bin/python" "$root/scripts/get_test_data.py" "$root/$venv/share" vocabulary xqa schema-suite
    export TIKTOKEN_ENCODINGS_BASE=$root/$venv/share/vocabulary
}
