// The sizes of this host's caches, and a hint to them.
#pragma once

#include <cstddef>

namespace jtcoll {

size_t level_two_cache_bytes();

// How much of the last-level cache one of `ranks` busy ranks can count on.
size_t cache_bytes_per_rank(int ranks);

// Whether all the cores of a processor are known to share its last-level cache.
bool cores_share_a_cache();

// Starts to take a cache line from the other cores, so that a later store need not wait for it.
inline void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  // The built-in would prefetch for reading, as not every x86-64 has this. The others skip it.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace jtcoll
