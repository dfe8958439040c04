#!/bin/sh
# Usage, on each of two hosts: torchrun.sh FIRST_HOST HOST_NUMBER PROGRAM
# Ranks meet on the first host, at the port after torchrun's.
# If the hosts do not share your home, first export the same secret on both:
#     openssl rand -hex 16        # once
#     export RONDO_SECRET=...     # on each host, with what that printed
exec torchrun --nnodes 2 --nproc-per-node 2 --master-addr "$1" --master-port "${PORT:-29500}" \
    --node-rank "$2" --no-python "$3"
