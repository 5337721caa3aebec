#!/usr/bin/env bash
# ./run_all.sh                           train and check all three tasks on two processes
# ./run_all.sh test [pytest options]     run the tests
# ./run_all.sh smoke [--require-gpus 2]  check this machine: a table, and outputs/smoke.xml
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  "" | test | smoke) ;;
  *) sed -n '2,4s/^# //p' "$0" >&2; exit 2 ;;
esac

# The stamp is written last, so that an interrupted install is done again.
wanted="$PWD $(cat requirements.txt pyproject.toml | cksum)"
if [[ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]]; then
  echo "Installing into .venv ..."
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --requirement requirements.txt
  echo "$wanted" > .venv/installed
fi

case "${1:-}" in
  "") exec .venv/bin/python -m tools.demo ;;
  test) exec .venv/bin/python -m pytest --numprocesses 3 "${@:2}" ;;
  smoke) exec .venv/bin/python -m pytest tests/test_smoke.py -m smoke --quiet --smoke-table \
    --junitxml outputs/smoke.xml "${@:2}" ;;
esac
