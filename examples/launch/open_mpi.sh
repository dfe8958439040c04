#!/bin/sh
# Usage: open_mpi.sh FIRST_HOST:SLOTS,OTHER_HOST:SLOTS PROGRAM
# mpirun does not tell ranks where rank 0 is, so RONDO_ROOT does.
RONDO_ROOT=${1%%[:,]*}:${PORT:-29501}
# Hosts that share your home need no secret. With one, any hosts will do.
RONDO_SECRET=$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')
export RONDO_ROOT RONDO_SECRET
exec mpirun --host "$1" -x RONDO_ROOT -x RONDO_SECRET "$2"
