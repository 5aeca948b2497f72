#!/bin/bash
# Installs jtcoll in each way that BUILD.md gives, and runs the demo outside the checkout:
#   scripts/test-builds.sh [editable] [wheel] [sdist] [git] [offline]
# It builds the last commit. All the ways share one new environment, so Torch is installed once.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
(($#)) || set -- wheel sdist git editable offline

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" source
cp source/examples/hello.py .
"${BASE_PYTHON:-python3}" -m venv environment
PATH=$scratch/environment/bin:$PATH
install() { pip install --quiet --disable-pip-version-check -c source/constraints.txt "$@"; }

for way in "$@"; do
  echo "== Build: $way"
  case $way in
    wheel) pip wheel --quiet --no-deps --wheel-dir dist ./source && install dist/jtcoll-*.whl ;;
    sdist)
      install build && python -m build --sdist --outdir dist source >/dev/null
      install dist/jtcoll-*.tar.gz
      ;;
    git) install "git+file://$scratch/source" ;;
    editable) install --editable ./source ;;
    offline)
      install scikit-build-core nanobind cmake ninja absl-py jax numpy torch
      # A namespace with no network proves that nothing is fetched.
      unshare --net --map-root-user pip install --quiet --no-index --no-build-isolation ./source
      ;;
    *) echo "Unknown way '$way'. Choose editable, wheel, sdist, git or offline." >&2 && exit 2 ;;
  esac
  jtcoll run -n 2 hello.py | grep -F "[rank0]: all_reduce on Torch: [3.0, 3.0, 3.0, 3.0]"
  pip uninstall --quiet --yes jtcoll
  rm -rf source/build
done
