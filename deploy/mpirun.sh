#!/usr/bin/env bash
# Runs a job on the hosts of a hostfile, with MPICH or Open MPI. If it fails, this launches it again on the
# hosts that still answer.
#
#   deploy/mpirun.sh HOSTFILE CONFIG [KEY=VALUE...]
#
# On several hosts the config or a KEY=VALUE must say who may connect:
#   cluster.secret_file=job.secret    only who has that file, which every host needs
#   cluster.transport=rpc             everyone, for a trusted network
set -u
if (($# < 2)); then
    echo "usage: $0 HOSTFILE CONFIG [KEY=VALUE...]" >&2
    exit 2
fi
hostfile=$1
shift
hosts=$(sed -E 's/#.*//; s/^[[:space:]]+|[[:space:]]+$//g' "$hostfile" | grep .) || { echo "$hostfile names no host" >&2; exit 2; }
trainer=$(command -v ps-trainer) || { echo "ps-trainer is not on the PATH" >&2; exit 2; }

if mpirun --version 2>&1 | grep -q 'Open MPI'; then
    # Other hosts get only the variables named with -x. Their values then stay off all command lines.
    names=$("$trainer" check --variables "$@") || exit
    options=()
    for name in $names; do
        printenv "$name" >/dev/null && options+=(-x "$name")  # otherwise each host may set its own
    done
    options+=(--map-by seq --bind-to none --hostfile)  # left to itself, it pins each rank to one core
else
    options=(-f)
fi

# mpirun waits for ever for a host that has dropped off the network, even after the other ranks have ended.
watch_for_lost_rank() {
    trap '' INT TERM
    while IFS= read -r line || [[ $line ]]; do
        printf '%s\n' "$line" >&2
        [[ $line =~ "so the job ends; launch it again"|"was lost while the job started" ]] && kill -USR1 $$
    done
}

answering_hosts() {
    local -A answers
    while read -r line; do
        host=${line%%[[:space:]:]*}
        if [[ ! ${answers[$host]:-} ]]; then
            timeout --kill-after 2 "${PROBE_SECONDS:-20}" mpirun -host "$host" -n 1 true &>/dev/null </dev/null
            answers[$host]=$?
            ((answers[$host])) && echo "$host does not answer, and is left out" >&2
        fi
        ((answers[$host])) || echo "$line"
    done <<<"$hosts"
}

in_use=$(mktemp) || exit 1
trap 'rm -f "$in_use"' EXIT
stopped= launcher=
trap 'stopped=130' INT  # the terminal has told mpirun too
trap 'stopped=143; kill $(jobs -p) 2>/dev/null' TERM
trap 'kill -KILL $launcher 2>/dev/null' USR1

failures=0 present=$hosts
until [[ $stopped ]]; do
    SECONDS=0 status=1
    if [[ $present ]]; then
        echo "$present" >"$in_use"
        mpirun "${options[@]}" "$in_use" -n "$(grep -c . "$in_use")" "$trainer" train "$@" 2> >(watch_for_lost_rank) &
        launcher=$!
        while kill -0 $launcher 2>/dev/null; do wait $launcher 2>/dev/null; done  # a signal ends a wait early
        wait $launcher
        status=$? launcher=
    fi
    [[ $stopped ]] && break
    case $status in
        0 | 130 | 143) exit $status ;;  # done, or stopped
        2) [[ $present == "$hosts" ]] && exit 2 ;;  # a wrong config or input, unless too few ranks are left
    esac
    ((SECONDS > 600)) && failures=0
    [[ $present == "$hosts" ]] && most=3 || most=100  # a host gets about an hour to come back
    ((++failures > most)) && exit 1
    pause=$((failures < 3 ? failures * 10 : 30))
    echo "the job ended with status $status; launching it again in $pause seconds" >&2
    sleep $pause &
    wait $!
    [[ $stopped ]] || present=$(answering_hosts)
    [[ $present == "$hosts" ]] && ((failures > 3)) && failures=0  # all are back
done
exit $stopped
