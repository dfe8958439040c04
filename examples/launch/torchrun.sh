#!/bin/sh
# Usage, on each of two hosts: torchrun.sh FIRST_HOST HOST_NUMBER PROGRAM
# Ranks meet on the first host, at the port after torchrun's. Export one RONDO_SECRET on both.
exec torchrun --nnodes 2 --nproc-per-node 2 --master-addr "$1" --master-port "${PORT:-29500}" \
    --node-rank "$2" --no-python "$3"
