#!/bin/bash
# A job that outlives preemption, its time limit and its node. The arguments are those of `gpunap run`:
#
#     sbatch --gpus=1 --time=4:00:00 preemptible.sbatch -- python train.py
#
# Submit it from a folder that all nodes share. The warning must leave time to write a snapshot there.
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

# A requeued job keeps its id, and so finds its snapshots. Its libraries are at one path on every node.
snapshots=$SLURM_SUBMIT_DIR/snapshots-$SLURM_JOB_ID
export GPUNAP_HOME=$SLURM_SUBMIT_DIR/.gpunap

# In the background, since a shell runs a trap only between commands.
gpunap run --to "$snapshots" --every 30m --on-signal USR1 "$@" &
supervisor=$!
trap 'kill -USR1 $supervisor; interrupted=1' USR1

interrupted=1
while ((interrupted)); do
    interrupted=0
    wait $supervisor
    status=$?
done

# 75: the job is saved and stopped.
((status != 75)) || scontrol requeue "$SLURM_JOB_ID"
exit $status
