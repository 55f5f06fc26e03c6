#!/usr/bin/env bash
# Runs a job on the hosts of a hostfile, with MPICH or Open MPI, and launches it again if it fails.
#
#   deploy/mpirun.sh HOSTFILE CONFIG [KEY=VALUE...]
set -u
if (($# < 2)); then
    echo "usage: $0 HOSTFILE CONFIG [KEY=VALUE...]" >&2
    exit 2
fi
hostfile=$1
shift
ranks=$(grep -cvE '^[[:space:]]*(#|$)' "$hostfile") || exit 2
trainer=$(command -v ps-trainer) || { echo "ps-trainer is not on the PATH" >&2; exit 2; }

if mpirun --version 2>&1 | grep -q 'Open MPI'; then
    # Left to itself, it pins each rank to one core.
    options=(--hostfile "$hostfile" --map-by seq --bind-to none)
else
    options=(-f "$hostfile")
fi

stopped=
trap 'stopped=130' INT  # the terminal has told mpirun too
trap 'stopped=143; kill $(jobs -p) 2>/dev/null' TERM

failures=0
until [[ $stopped ]]; do
    SECONDS=0
    mpirun "${options[@]}" -n "$ranks" "$trainer" train "$@" &
    launcher=$!
    while wait $launcher; status=$?; kill -0 $launcher 2>/dev/null; do :; done
    [[ $stopped ]] && break
    case $status in
        0 | 2 | 130 | 143) exit $status ;;  # done, a mistake in the config or input, or stopped
    esac
    ((SECONDS > 600)) && failures=0
    ((++failures > 3)) && exit $status
    echo "the job ended with status $status; launching it again in $((failures * 10)) seconds" >&2
    sleep $((failures * 10)) &
    wait $!
done
exit $stopped
