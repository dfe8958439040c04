#!/bin/sh
# Usage: run_tool.sh VENV TOOL [ARGUMENT...]
# Runs the machine's own TOOL or, if it has none, a copy that pip installs in VENV.
set -eu

venv=$1
tool=$2
shift 2

# Framework tests need the Python that has the frameworks, whichever `pytest` is first on the path.
if [ "$tool" = pytest ] && python3 -c 'import pytest' 2>/dev/null; then
    exec python3 -m pytest "$@"
fi
if [ "$tool" != pytest ] && "$tool" --version >/dev/null 2>&1; then
    exec "$tool" "$@"
fi

if [ ! -x "$venv/bin/$tool" ]; then
    package=$tool
    if [ "$tool" = ctest ]; then
        package=cmake
    fi
    echo "$tool is missing: installing the Python package $package in $venv" >&2
    if [ ! -x "$venv/bin/pip" ] && ! python3 -m venv --system-site-packages "$venv" >&2; then
        echo "Cannot make $venv. Install $package, or python3 with its venv module." >&2
        exit 1
    fi
    "$venv/bin/pip" install --quiet --disable-pip-version-check --ignore-installed \
        --constraint "$(dirname "$0")/constraints.txt" "$package" >&2
fi
exec "$venv/bin/$tool" "$@"
