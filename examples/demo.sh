#!/bin/sh
# The whole loop in about a minute: offline, in a state folder of its own.
set -eu
folder=$(mktemp -d)
cp "$(dirname "$0")/train.py" "$folder"
export ECOSCHED_HOME="$folder/state" ECOSCHED_OFFLINE=1
trap 'ecosched cancel 1 >/dev/null 2>&1 || true; ecosched daemon stop >/dev/null; rm -rf "$folder"' EXIT
trap 'exit 1' INT TERM
cd "$folder"

step() {
  printf '\n# %s\n$ ' "$1"
  shift
  echo "$@"
  "$@"
}

step "The plan for the next 24 hours on California's grid." \
  ecosched estimate --region US-CAL-CISO train.py
step "Through the queue. So short a deadline leaves nothing to save, and the pilot still costs." \
  ecosched submit --region US-CAL-CISO --not-before 10s --deadline 2m train.py
step "The prompt is back; a daemon will start the job." ecosched queue
step "Wait for it." ecosched wait 1
step "Predicted beside actual." ecosched report 1
