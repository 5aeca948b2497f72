#include "cache.h"

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

namespace jtcoll {
namespace {

struct Cache {
  size_t bytes = 32 << 20;  // A common server's, for when the kernel does not say.
  int cpus = 8;
};

// sysconf would give the sum of a processor's last-level caches, and a core can use only one.
Cache read_last_level() {
  Cache cache;
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    size_t kibibytes;
    std::string mask;
    if (!(std::ifstream(folder + "/size") >> kibibytes) ||
        !(std::ifstream(folder + "/shared_cpu_map") >> mask)) {
      return cache;
    }
    cache = {kibibytes << 10, 0};
    for (const char digit : mask) {
      if (digit != ',')
        cache.cpus += std::popcount<unsigned>(digit - (digit > '9' ? 'a' - 10 : '0'));
    }
  }
}

}  // namespace

size_t cache_bytes_per_rank(int ranks) {
  static const Cache cache = read_last_level();
  return cache.bytes / std::max(1, std::min(ranks, cache.cpus));
}

}  // namespace jtcoll
