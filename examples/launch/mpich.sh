#!/bin/sh
# Usage: mpich.sh FIRST_HOST:SLOTS,OTHER_HOST:SLOTS PROGRAM
# mpiexec does not tell ranks where rank 0 is, so RONDO_ROOT does. It passes the environment on.
RONDO_ROOT=${1%%[:,]*}:${PORT:-29501}
# Hosts that share your home need no secret. With one, any hosts will do.
RONDO_SECRET=$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')
export RONDO_ROOT RONDO_SECRET
exec mpiexec.hydra -hosts "$1" "$2"
