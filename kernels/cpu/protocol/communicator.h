// The ranks of one host, and the one way in which they exchange data: the step.
//
// Each rank has two slots in shared memory, and step n uses slot n % 2:
//
//   a rank             because
//   1. fills its slot  every peer has posted step n - 1, so has finished reading step n - 2
//   2. posts n         a release store, which publishes the slot
//   3. waits for all   acquire loads, until every peer has posted n
//   4. reads any slot  no peer can refill it until this rank has posted step n + 1
//
// Data that has one reader goes by lane instead. Two ranks share two lanes and swap them at each
// step, so a rank writes to the lines that it has just read. That moves each cache line between
// cores once, where a slot moves it to the reader and then has to take it back.
//
// The first step of a call also carries its signature. Every rank compares them all before it
// writes to any tensor, so they all find a mismatch together and stay in step.
//
// A group has one communicator for each channel, all on one file. They take steps independently,
// and share the first fault and the record of calls.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "protocol/call.h"
#include "protocol/recorder.h"
#include "protocol/roster.h"
#include "protocol/segment.h"
#include "protocol/wait.h"

namespace jtcoll {

inline constexpr const char* kOutOfStepMessage =
    "That leaves the group out of step. Make a new group.";
inline constexpr const char* kBusyMessage =
    "Another thread is in a collective on this group, and the ranks could pair the two calls "
    "differently. Give each thread its own group, from Group.split(0).";

inline constexpr const char* kUnpairedMessage =
    "jtcoll's collectives and torch.distributed's do not pair with each other. Every rank must "
    "make each call through the same one of the two.";

// How long a rank waits before it warns that a peer is blocked in the other channel.
inline constexpr Seconds kWarnUnpairedAfter{5};

// From here on a call is worth giving up the GIL for, even if it never has to wait.
inline constexpr size_t kLongCallBytes = 64 * 1024;

struct Slot {
  static constexpr size_t kInlineBytes = 48;
  static constexpr size_t kBytes = 128 * 1024;

  // One cache line, so that a tiny message arrives with its flag.
  alignas(128) std::atomic<uint32_t> step;
  uint32_t offers_addresses;  // In a first step: inline_data locates the tensors.
  uint64_t signature;
  std::byte inline_data[kInlineBytes];

  alignas(128) std::byte data[kBytes];
};

class Communicator {
 public:
  struct Options {
    int rank;
    std::vector<int> names;  // The number by which errors call each rank.
    Seconds timeout;
    bool crowded;  // The ranks outnumber their CPUs.
    int channel = 0;
  };

  // The size of the zeroed file that the ranks share. Throws past kMaxRanks.
  static size_t file_bytes(int size);

  // Takes over `fd`, even if it throws. The channels of a rank may be given the same one.
  Communicator(int fd, Options options);
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool crowded() const { return crowded_; }
  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  const Roster& roster() const { return roster_; }
  std::vector<std::string> recent_calls(int rank) const { return ranks_[rank].recorder.recent(); }
  uint64_t calls_made(int rank) const { return ranks_[rank].recorder.count(); }
  // A line for an error: the call that the rank is blocked in, or else its last, in any channel.
  std::string last_call(int rank) const;
  // For a wait that happens outside this class. See Recorder::set_waiting.
  void set_waiting(bool waiting) { ranks_[rank_].recorder.set_waiting(waiting); }
  bool is_waiting(int rank) const { return ranks_[rank].recorder.is_waiting(); }

  // Notes the CPU on which this rank is waiting, and says whether `peer` last waited there too.
  bool shares_cpu_with(int peer) const;

  // Zeroed bytes for each rank's point-to-point inbox. No page is touched until it is used.
  static constexpr size_t kMailboxBytes = 520 * 1024;
  std::byte* mailbox_area(int rank) const { return ranks_[rank].mailbox; }

  // Any thread may call these five, during a call too.

  // Makes `error` the group's fault unless it has one, and wakes every rank.
  void fail(const Error& error);
  void abort();
  // Throws, having told the peers, which would otherwise wait for this rank until their timeout.
  [[noreturn]] void fail_for_memory(std::string_view call, std::string_view purpose);
  void close();
  // Throws if the group has a fault, is closed, or belongs to a parent process.
  void check_usable() const;
  // Also throws, and makes it the group's fault, if a peer has died.
  void check_peers();

 private:
  friend class Exchange;

  static constexpr size_t kLanesBytes = 256 * 1024;
  static_assert(kLanesBytes / kMaxRanks >= 128);

  struct Header {
    struct alignas(128) {
      Bell bell;
    } channels[kChannels];
    Roster::Shared roster;
    // Set by the first rank to attach, since ranks in different containers may see different
    // caches.
    std::atomic<size_t> chunk_bytes;
  };
  struct RankArea {
    Slot slots[2];
    alignas(128) std::byte lanes[kLanesBytes];
    Recorder recorder;
    // The step at which the rank gave up in mid-call, or zero.
    alignas(128) std::atomic<uint64_t> abandoned_at;
    // One more than the CPU on which the rank last had to wait, or zero.
    std::atomic<int> waited_on;
    alignas(128) std::byte mailbox[kMailboxBytes];
  };

  Bell& bell() const { return header_->channels[channel_].bell; }
  const Recorder& other_channel(int rank) const {
    return ranks_[rank + (channel_ ? -size_ : size_)].recorder;
  }

  std::shared_ptr<Descriptors> file_;
  int channel_, rank_, size_;
  bool crowded_;
  size_t lane_bytes_;
  std::atomic<Seconds> timeout_;
  Mapping mapping_;
  Header* header_;
  RankArea* ranks_;  // This channel's.
  Roster roster_;
  size_t chunk_bytes_;
  std::unique_ptr<std::byte[]> scratch_;
  bool single_copy_refused_ = false;
  std::atomic<bool> busy_ = false, closed_ = false;
  // Slots hold the low 32 bits. Starting just short of their wrap makes every test cross it.
  uint64_t step_ = (uint64_t{1} << 32) - 64;
};

// One call's sole use of a communicator.
class Exchange {
 public:
  Exchange(Communicator& communicator, const Call& call, Caller& caller);
  ~Exchange();
  Exchange(const Exchange&) = delete;

  // This rank's slot for the next step, and any rank's for the last one.
  Slot& outbox() const { return group_.ranks_[group_.rank_].slots[(group_.step_ + 1) % 2]; }
  const Slot& inbox(int rank) const { return group_.ranks_[rank].slots[group_.step_ % 2]; }
  // Holds what `peer` sent in the last step, and takes what it will get in the next.
  std::byte* lane(int peer) const {
    const bool swapped = group_.step_ % 2;
    return group_.ranks_[swapped ? peer : group_.rank_].lanes +
           (swapped ? group_.rank_ : peer) * group_.lane_bytes_;
  }
  size_t lane_bytes() const { return group_.lane_bytes_; }
  // What a rank should send to a peer in a step, if the slot or the lane has room.
  size_t chunk_bytes() const { return group_.chunk_bytes_; }
  // Slot::kBytes of this rank's own.
  std::byte* scratch() const { return group_.scratch_.get(); }
  bool opened() const { return opened_; }
  const Roster& roster() const { return group_.roster_; }
  // Whether some rank has failed to read a peer's private memory. Every rank sets it in one call.
  bool& single_copy_refused() const { return group_.single_copy_refused_; }

  // The next step posts these with its flag. Written in the slot one at a time, each would have to
  // take the flag's cache line back from the peers that are watching it.
  bool offers_addresses = false;
  alignas(kLargestElement) std::byte inline_data[Slot::kInlineBytes] = {};

  void step();
  // For a call that uses peers' tensors where they lie. Throws if a peer has given up on the call,
  // since its tensors are then its own again.
  void check_tensors_are_lent() const { check_none_gave_up_by(group_.step_ + 1); }
  // The last step of such a call, after which it checks that again.
  void release_tensors();

 private:
  void meet();
  void check_none_gave_up_by(uint64_t step) const;
  int first_missing(int from) const;
  void wait_for_peers(int missing);
  void fail_if_hopeless(const Pace& pace);
  Seconds timeout() const { return caller_.timeout.value_or(group_.timeout()); }
  int first_missing_in_other_channel() const;
  Error timeout_error() const;
  [[noreturn]] void throw_mismatch();

  Communicator& group_;
  const Call& call_;
  Caller& caller_;
  const uint64_t signature_;
  bool opened_ = false;
};

}  // namespace jtcoll
