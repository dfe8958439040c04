#!/bin/sh
# Usage: sbatch slurm.sh PROGRAM
# Ranks meet on the step's first node, at a port that follows from the job's number.
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 2
# Hosts that share your home need no secret. With one, any hosts will do.
RONDO_SECRET=$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')
export RONDO_SECRET
exec srun "$1"
