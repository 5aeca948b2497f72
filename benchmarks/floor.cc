// The work of a two-rank all-reduce on symmetric memory, with no second rank: each of two arrays
// ends up holding their sum.
#include <cstddef>

extern "C" void add_into_both(float* __restrict a, float* __restrict b, size_t count) {
  for (size_t i = 0; i < count; ++i) a[i] = b[i] = a[i] + b[i];
}
