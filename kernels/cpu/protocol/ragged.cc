#include "protocol/ragged.h"

#include <algorithm>
#include <cstring>

#include "protocol/peer_memory.h"
#include "simd/mover.h"

namespace jtcoll {
namespace {

// Nothing can interrupt a single copy.
constexpr size_t kSingleCopyUpToBytes = 64 << 20;

// What each rank tells all the others in every step.
struct Progress {
  bool needs_another_step;
  bool single_copy_refused;
};

Bytes part_of(Bytes block, size_t begin, size_t width) {
  begin = std::min(begin, block.size());
  return block.subspan(begin, std::min(width, block.size() - begin));
}

// Each step carries the next part of every block, by lane. A large block sends its address instead,
// for the kernel to copy from. Returns false if any rank was refused that.
bool try_exchange(Exchange& exchange, int rank, std::span<const Bytes> sources,
                  std::span<const Bytes> targets) {
  const int size = static_cast<int>(sources.size());
  const size_t width = std::min(exchange.lane_bytes(), exchange.chunk_bytes());
  // Both ends of a block know its length, so they choose alike.
  const auto is_lent = [&](Bytes block) {
    return block.size() >= kSingleCopyFromBytes && block.size() <= kSingleCopyUpToBytes &&
           !exchange.single_copy_refused();
  };
  // Each rank starts with the next, so that they do not all read from one at once.
  const auto for_each_peer = [&](auto visit) {
    for (int turn = 1; turn < size; ++turn) visit((rank + turn) % size);
  };
  Mover mover;
  const auto copy = [&](std::byte* to, const std::byte* from, size_t bytes) {
    if (bytes > 0) mover.add({to, from, false}, bytes);
  };

  bool refused = false, borrowed = false;
  for (size_t begin = 0;; begin += width) {
    bool goes_on = false;
    for_each_peer([&](int peer) {
      const Bytes block = sources[peer];
      if (!is_lent(block)) {
        const Bytes part = part_of(block, begin, width);
        copy(exchange.lane(peer), part.data(), part.size());
        goes_on |= block.size() > begin + width;
      } else if (begin == 0) {
        const auto address = reinterpret_cast<uint64_t>(block.data());
        std::memcpy(exchange.lane(peer), &address, sizeof address);
        goes_on = true;  // The next step says that the block has been read.
      }
    });
    mover.flush();
    const Progress own = {goes_on, refused};
    std::memcpy(exchange.inline_data, &own, sizeof own);
    borrowed ? exchange.release_tensors() : exchange.step();

    for_each_peer([&](int peer) {
      Progress theirs;
      std::memcpy(&theirs, exchange.inbox(peer).inline_data, sizeof theirs);
      goes_on |= theirs.needs_another_step;
      refused |= theirs.single_copy_refused;
    });
    if (refused) return false;
    for_each_peer([&](int peer) {
      const Bytes block = targets[peer];
      if (!is_lent(block)) {
        const Bytes part = part_of(block, begin, width);
        copy(part.data(), exchange.lane(peer), part.size());
      } else if (begin == 0 && !refused) {
        uint64_t address;
        std::memcpy(&address, exchange.lane(peer), sizeof address);
        refused = !read_peer_memory(exchange.roster(), peer, address, block.data(), block.size());
        borrowed = true;
      }
    });
    const Bytes kept = part_of(sources[rank], begin, goes_on ? width : SIZE_MAX);
    if (!kept.empty()) copy(targets[rank].data() + begin, kept.data(), kept.size());
    if (!goes_on) break;
  }
  mover.flush();
  return true;
}

}  // namespace

void exchange_rows(Communicator& communicator, std::span<const Bytes> sources,
                   std::span<const Bytes> targets, Caller& caller) {
  const auto is_long = [](Bytes block) { return block.size() >= kLongCallBytes; };
  if (std::ranges::any_of(targets, is_long)) caller.let_others_run();
  const Call call = {.collective = Collective::kAllToAll, .tag = "the rows of a ragged collective"};
  Exchange exchange(communicator, call, caller);
  while (!try_exchange(exchange, communicator.rank(), sources, targets)) {
    exchange.single_copy_refused() = true;
  }
}

}  // namespace jtcoll
