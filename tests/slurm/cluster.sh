#!/usr/bin/env bash
# Runs a command with a private, single-node Slurm: cluster.sh COMMAND...
# Needs root, and Debian's slurm-wlm and munge. The cluster has separate namespaces, so it is reachable on their
# loopback interface only, and none of its processes can outlive this script.
set -euo pipefail

if [ $$ != 1 ]; then
    for program in munged slurmctld slurmd; do
        command -v $program > /dev/null || { echo "$program is missing: apt-get install slurm-wlm munge" >&2; exit 2; }
    done
    [ "$(id -u)" = 0 ] || { echo "slurmd has to run as root" >&2; exit 2; }
    exec unshare --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

ip link set lo up
# glibc refuses to resolve even localhost for Slurm while the only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
home=$(mktemp -d)
trap 'kill $(jobs -p); wait; rm -rf "$home"' EXIT
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
head -c 1024 /dev/urandom > "$home/munge.key"
chmod 600 "$home/munge.key"

export SLURM_CONF=$home/slurm.conf
cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=3
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=shared Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END

munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
    --pid-file="$home/munged.pid" --seed-file="$home/munge.seed" &> "$home/munged.log" &
for _ in $(seq 100); do [ -S "$home/munge.socket" ] || sleep 0.1; done
slurmctld -D &> "$home/slurmctld.log" &
slurmd -D &> "$home/slurmd.log" &
for _ in $(seq 60); do
    [ "$(sinfo --noheader --partition shared --format %T 2> /dev/null)" = idle ] && ready=1 && break
    sleep 0.5
done
[ -n "${ready:-}" ] || { tail -n 20 "$home"/*.log >&2; exit 1; }
"$@"
