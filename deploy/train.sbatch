#!/usr/bin/env bash
# Runs a job under Slurm, and queues it again if it fails. Each task is one rank.
#
#   sbatch deploy/train.sbatch CONFIG [KEY=VALUE...]
#
# On several nodes the config or a KEY=VALUE must say who may connect:
#   cluster.secret_file=job.secret    only who has that file, which every node needs
#   cluster.transport=rpc             everyone, for a trusted network
#
#SBATCH --job-name=ps-trainer
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the job commits its position and stops.
#SBATCH --signal=TERM@120

# scancel signals this shell too, and its exit would cut the last commit short.
trap 'stopped=1' TERM

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" ps-trainer train "$@"
status=$?

case $status in
    0 | 2 | 130 | 143) ;;  # done, a mistake in the config or input, or stopped
    *) [[ -z ${stopped:-} ]] && ((${SLURM_RESTART_COUNT:-0} < 3)) && scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit $status
