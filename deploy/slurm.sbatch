#!/bin/bash
# Runs a training command with screener beside it, and screens what is left when it ends:
#
#   sbatch --gpus=8 --time=12:00:00 deploy/slurm.sbatch sft.yaml srun python train.py
#
# The job's exit status is the training command's: a fault in screener never ends training.
set -u

if (($# < 2)); then
    echo "usage: sbatch slurm.sbatch CONFIG COMMAND..." >&2
    exit 2
fi
config=$1
shift

# The store works on the node's disk, since DuckDB's locks are not safe on a shared file system.
# Weights that are converted for the probe go there too.
# The store's copy beside the config carries baselines and unsent alerts over to the next job.
kept=${SCREENER_DB:-${config%.*}.duckdb}
scratch=$(mktemp -d "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/screener.XXXXXX") || exit
store=$scratch/screener.duckdb
watch=(screener watch --config "$config" --db "$store" --device cpu)

copy_store() {
    [[ -f $1 ]] || return 0
    cp -- "$1" "$2.part" && rm -f -- "$2".{wal,journal} && mv -- "$2.part" "$2" || return
    for part in wal journal; do
        if [[ -f $1.$part ]]; then cp -- "$1.$part" "$2.$part" || return; fi
    done
}

# A trapped signal ends `wait` early, so wait again until the process is gone.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done
    wait "$1"
}

copy_store "$kept" "$store" || exit
TMPDIR=$scratch "${watch[@]}" &
watcher=$!
"$@" &
training=$!

cancelled=false
trap 'cancelled=true; kill "$training" "$watcher" 2>/dev/null' TERM INT

# Cancelled or out of time, the job has seconds left and training may use them all: do not wait.
while ! $cancelled && kill -0 "$training" 2>/dev/null; do wait "$training"; done
kill "$watcher" 2>/dev/null
wait_for "$watcher"

if ! $cancelled; then
    TMPDIR=$scratch "${watch[@]}" --once &
    watcher=$!
    wait_for "$watcher" || echo "screener did not finish; see its messages above." >&2
fi
copy_store "$store" "$kept" && rm -r -- "$scratch"

wait_for "$training"
