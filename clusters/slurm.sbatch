#!/usr/bin/env bash
# A run or a sweep on one node, which saves before its time is up and goes back into the queue.
# Submit it from the checkout. Options before the script's name replace those below.
#   sbatch clusters/slurm.sbatch run tdmpc-pendulum
#   sbatch --gpus=1 --array=0-4 clusters/slurm.sbatch run my.yaml name=lift
#   sbatch --cpus-per-task=32 clusters/slurm.sbatch tune rates.yaml
#
#SBATCH --job-name=rlplatform
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

ray=ray==2.61.0
venv=${RLPLATFORM_VENV:-.venv}
max_requeues=${RLPLATFORM_MAX_REQUEUES:-100}

refuse() {
    echo "slurm.sbatch: $*" >&2
    exit 2
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "This is not a Slurm job. Submit it with sbatch."
[[ $# -ge 2 && $1 =~ ^(run|tune)$ ]] ||
    refuse "Give 'run CONFIG' or 'tune SWEEP.yaml', and then any KEY=VALUE."

# A requeued job keeps its number, so it has the same name and continues the same run.
name=slurm-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}
seed=${SLURM_ARRAY_TASK_ID:-}
tracking=off
arguments=()
for argument; do
    case $argument in
        name=*) name=${argument#*=} ;;
        seed=*) seed=${argument#*=} ;;
        tracking.uri=*) tracking=${argument#*=} ;;
        *) arguments+=("$argument") ;;
    esac
done
[[ $tracking =~ ^(off$|https?://) ]] ||
    refuse "tracking.uri must be a server or off: jobs cannot share an SQLite file over NFS."
arguments+=("name=$name${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}" "tracking.uri=$tracking")
[[ -z $seed ]] || arguments+=("seed=$seed")

# USR1 warns of the time limit. TERM is scancel or preemption, and then it is Slurm that decides
# whether the job runs again. Either way, the run is asked to save.
child='' warned='' ended='' interrupted=''
pass_on() {
    interrupted=1
    [[ -z $child ]] || kill -TERM "$child" 2>/dev/null || true
}
trap 'warned=1; pass_on' USR1
trap 'ended=1; pass_on' TERM

if [[ ! -e $venv/installed ]]; then
    [[ -e clusters/install.sh ]] ||
        refuse "Nothing is installed in $venv. Submit from the checkout, or set RLPLATFORM_VENV."
    mkdir -p "$venv"
    (
        flock 9 # An array's tasks start together, and one installs for all.
        [[ -e $venv/installed ]] || bash clusters/install.sh "$venv" "$ray"
    ) 9>"$venv/install.lock"
fi
found=ray==$("$venv/bin/python" -c 'from importlib.metadata import version; print(version("ray"))')
[[ $found == "$ray" ]] || refuse "$venv has $found, not $ray. Run: clusters/install.sh $venv"

# The run then starts a Ray of its own: inside this allocation, on loopback, with a random token.
unset RAY_ADDRESS
"$venv/bin/rlplatform" "${arguments[@]}" &
child=$!
[[ -z $warned$ended ]] || pass_on

# A signal ends `wait` early, while the run is still saving.
interrupted=1
while [[ -n $interrupted ]]; do
    interrupted='' status=0
    wait "$child" || status=$?
done
child=''

if [[ $status == 143 && -n $warned && -z $ended ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
        echo "slurm.sbatch: Time is nearly up, so job $SLURM_JOB_ID goes back into the queue." >&2
        # In an array, a bare number can stand for all of its tasks.
        job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
        scontrol requeue "$job"
    else
        echo "slurm.sbatch: Not requeued, as RLPLATFORM_MAX_REQUEUES is $max_requeues." >&2
    fi
fi
exit "$status"
