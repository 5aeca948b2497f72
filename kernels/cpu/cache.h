#pragma once

#include <cstddef>

namespace jtcoll {

// How much of the last-level cache one of `ranks` busy ranks can count on.
size_t cache_bytes_per_rank(int ranks);

}  // namespace jtcoll
