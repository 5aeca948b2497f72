#!/bin/bash
# Runs the tests that need a GPU: scripts/test-gpu.sh PYTHON [pytest's arguments]
# It downloads nothing, since a GPU machine has its own builds of Torch and JAX, and may be offline.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift

if ! "$python" -c "import jtcoll_kernels._cpu" 2>/dev/null; then
  echo "== jtcoll is not installed, so building it into build/gpu"
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
    --target build/gpu .
  export PYTHONPATH=$PWD/build/gpu${PYTHONPATH:+:$PYTHONPATH}
fi
exec "$python" -m pytest "${@:-tests/gpu}"
