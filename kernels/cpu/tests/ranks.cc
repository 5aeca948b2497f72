#include "ranks.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <future>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

// ThreadSanitizer knows memory by its address. If each rank mapped the file for itself, it would
// see no sharing and so no race. These give every mapping of a file the same address.
namespace {

struct Shared {
  void* address;
  int users;
};
std::mutex mappings_mutex;
std::map<ino_t, Shared> mappings;

}  // namespace

extern "C" {
void* __real_mmap(void*, size_t, int, int, int, off_t);
int __real_munmap(void*, size_t);

void* __wrap_mmap(void* hint, size_t bytes, int protection, int flags, int fd, off_t offset) {
  struct stat file;
  if (fstat(fd, &file) != 0) return __real_mmap(hint, bytes, protection, flags, fd, offset);
  const std::lock_guard lock(mappings_mutex);
  Shared& shared = mappings[file.st_ino];
  if (shared.users++ == 0) shared.address = __real_mmap(hint, bytes, protection, flags, fd, offset);
  return shared.address;
}

int __wrap_munmap(void* address, size_t bytes) {
  const std::lock_guard lock(mappings_mutex);
  for (auto& [inode, shared] : mappings) {
    if (shared.users > 0 && shared.address == address && --shared.users > 0) return 0;
  }
  return __real_munmap(address, bytes);
}
}

namespace jtcoll::tests {
namespace {

int new_file(size_t bytes) {
  const int fd = memfd_create("jtcoll-test", 0);
  if (fd < 0 || ftruncate(fd, bytes) != 0) throw std::runtime_error("Cannot make a memfd.");
  return fd;
}

}  // namespace

void on_ranks(int size, const std::function<void(Communicator&)>& body, Seconds timeout) {
  const int fd = new_file(Communicator::file_bytes(size));
  std::vector<int> names(size);
  std::iota(names.begin(), names.end(), 0);
  const bool crowded = size > static_cast<int>(std::thread::hardware_concurrency());
  std::vector<std::unique_ptr<Communicator>> communicators;
  for (int rank = 0; rank < size; ++rank) {
    communicators.emplace_back(new Communicator(dup(fd), {rank, names, timeout, crowded}));
  }
  close(fd);

  std::vector<std::future<void>> ranks;
  for (auto& communicator : communicators) {
    ranks.push_back(std::async(std::launch::async, [&] {
      try {
        body(*communicator);
      } catch (...) {
        communicator->abort();
        throw;
      }
    }));
  }
  for (auto& rank : ranks) rank.get();
}

std::shared_ptr<Segment> new_segment(size_t part_bytes, int parts) {
  static uint64_t made = 0;
  const int fd = new_file(part_bytes * parts);
  auto segment = Segment::map(fd, {++made, part_bytes, parts});
  close(fd);
  return segment;
}

}  // namespace jtcoll::tests
