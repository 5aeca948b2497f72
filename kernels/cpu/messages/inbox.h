// A bounded queue in shared memory, which any rank fills and one rank empties.
#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "layout/dtype.h"
#include "protocol/roster.h"
#include "protocol/wait.h"

namespace jtcoll {

struct Envelope {
  enum Kind : uint8_t { kWhole, kOffer, kAccept, kData };

  Kind kind;
  DType dtype;
  int16_t source;  // The rank that wrote the cell.
  int64_t tag;
  uint64_t number;  // Among its sender's messages.
  uint64_t bytes;   // Of the whole message.
};

struct alignas(128) Cell {
  static constexpr size_t kBytes = 32 * 1024;

  std::atomic<uint64_t> published;  // One more than the ticket that last filled it.
  // Of the last claim: one more than its ticket, times kMaxRanks, plus the rank that made it.
  std::atomic<uint64_t> claim;
  Envelope envelope;
  alignas(kLargestElement) std::byte data[kBytes];  // Starts in the flag's cache line.
};

// Starts as zeros. Ticket t is the right to fill cell t % kCells.
class Inbox {
 public:
  static constexpr int64_t kCells = 16;

  // For writers.

  // Has `fill` write the next cell. If there is no room it returns false, and the bell of `writer`
  // will ring once there is. The writer keeps `seen_head` from push to push, so that it seldom has
  // to take that cache line from the owner.
  template <class Fill>
  bool push(int writer, uint64_t& seen_head, Fill fill) {
    // Signed, since the ticket may be stale.
    const auto fits = [&](uint64_t ticket) {
      return static_cast<int64_t>(ticket - seen_head) < kCells;
    };
    const auto has_room = [&](uint64_t ticket) {
      if (!fits(ticket)) seen_head = head_.load();
      return fits(ticket);
    };
    uint64_t ticket = tail_.load(std::memory_order_relaxed);
    do {
      if (!has_room(ticket)) {
        std::atomic<uint64_t>& word = blocked_[writer / 64];
        const uint64_t bit = uint64_t{1} << writer % 64;
        if (!(word.load() & bit)) word.fetch_or(bit);
        if (!has_room(ticket)) return false;
      }
    } while (!tail_.compare_exchange_weak(ticket, ticket + 1, std::memory_order_relaxed));
    Cell& cell = cells_[ticket % kCells];
    cell.claim.store((ticket + 1) * kMaxRanks + writer, std::memory_order_relaxed);
    fill(cell);
    cell.published.store(ticket + 1, std::memory_order_release);
    bell.ring();
    return true;
  }

  // For the owner.

  // The oldest cell, or null if it is not there yet.
  const Cell* front() const {
    const Cell& cell = cells_[popped() % kCells];
    return cell.published.load(std::memory_order_acquire) == popped() + 1 ? &cell : nullptr;
  }
  // Frees the oldest cell, and calls `wake` with each rank that found no room.
  template <class Wake>
  void pop(Wake wake) {
    // Sequentially consistent, as in push: a writer sees the room, or its bit is seen here.
    head_.store(popped() + 1);
    for (int word = 0; word < kMaxRanks / 64; ++word) {
      if (!blocked_[word].load()) continue;
      for (uint64_t bits = blocked_[word].exchange(0); bits; bits &= bits - 1) {
        wake(word * 64 + std::countr_zero(bits));
      }
    }
  }
  uint64_t claimed() const { return tail_.load(std::memory_order_relaxed); }
  uint64_t popped() const { return head_.load(std::memory_order_relaxed); }
  // The rank that has claimed the oldest cell, or -1.
  int front_writer() const {
    const uint64_t claim = cells_[popped() % kCells].claim.load(std::memory_order_relaxed);
    return claim / kMaxRanks == popped() + 1 ? static_cast<int>(claim % kMaxRanks) : -1;
  }

  alignas(128) Bell bell;  // The owner's: it rings for a new cell here, and for room elsewhere.
  std::atomic<uint64_t> awaited;  // What the owner is asleep on, for other ranks' errors.

 private:
  alignas(128) std::atomic<uint64_t> tail_;
  alignas(128) std::atomic<uint64_t> head_;
  std::atomic<uint64_t> blocked_[kMaxRanks / 64];
  Cell cells_[kCells];
};

}  // namespace jtcoll
