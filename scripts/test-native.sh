#!/bin/bash
# Builds and runs the C++ engine's tests: scripts/test-native.sh [thread] [address] [aarch64]
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- thread address aarch64

for way in "$@"; do
  options=() runner=()
  case $way in
    # The fences that ThreadSanitizer warns of only decide who is woken. No data depends on them.
    thread) flags="-O1 -g1 -fsanitize=thread -Wno-tsan" runner=(setarch --addr-no-randomize) ;;
    address)
      flags="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
      runner=(setarch --addr-no-randomize)  # Older sanitizers crash under newer kernels' ASLR.
      ;;
    aarch64)
      flags="-O2" runner=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
      options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
      ;;
    *) echo "Unknown way '$way'. Choose thread, address or aarch64." >&2 && exit 2 ;;
  esac
  echo "== C++ tests: $way"
  cmake -S kernels/cpu/tests -B "build/native-$way" -G Ninja --log-level=WARNING \
    -DJTCOLL_WERROR=ON -DCMAKE_CXX_FLAGS="$flags" "${options[@]}"
  cmake --build "build/native-$way" -- --quiet
  "${runner[@]}" "build/native-$way/native_tests"
done
