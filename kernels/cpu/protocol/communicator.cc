#include "protocol/communicator.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "simd/cache.h"

namespace jtcoll {
namespace {

// A step touches up to six chunks: two of the input, two of the output, and two lanes.
size_t agree_on_chunk_bytes(std::atomic<size_t>& shared) {
  const size_t own =
      std::clamp(std::bit_floor(level_two_cache_bytes() / 6), Slot::kBytes / 4, Slot::kBytes);
  size_t first = 0;
  return shared.compare_exchange_strong(first, own, std::memory_order_relaxed) ? own : first;
}

}  // namespace

size_t Communicator::file_bytes(int size) {
  if (size < 1 || size > kMaxRanks) {
    throw Error(ErrorKind::kBadValue,
                concat("A group can have 1 to ", kMaxRanks, " ranks on a host, got ", size, "."));
  }
  return sizeof(Header) + kChannels * size * (sizeof(RankArea) + sizeof(Roster::Entry));
}

Communicator::Communicator(int fd, Options options)
    : file_(Descriptors::adopt(fd)),
      channel_(options.channel),
      rank_(options.rank),
      size_(static_cast<int>(options.names.size())),
      crowded_(options.crowded),
      lane_bytes_(kLanesBytes / std::max(size_, 2) / 128 * 128),
      timeout_(options.timeout),
      mapping_(fd, file_bytes(size_)),
      header_(reinterpret_cast<Header*>(mapping_.data())),
      ranks_(reinterpret_cast<RankArea*>(header_ + 1) + channel_ * size_),
      roster_(fd, &header_->roster,
              reinterpret_cast<Roster::Entry*>(ranks_ + (kChannels - channel_) * size_), channel_,
              rank_, std::move(options.names)),
      chunk_bytes_(agree_on_chunk_bytes(header_->chunk_bytes)),
      scratch_(new std::byte[Slot::kBytes]) {}

Communicator::~Communicator() { close(); }

std::string Communicator::last_call(int rank) const {
  const Recorder &own = ranks_[rank].recorder, &other = other_channel(rank);
  const bool elsewhere =
      !own.is_waiting() && (other.is_waiting() || other.last_call_time() > own.last_call_time());
  const auto calls = (elsewhere ? other : own).recent(1);
  if (calls.empty()) return "none";
  return elsewhere ? concat(calls[0], ", through ", kChannelNames[1 - channel_]) : calls[0];
}

bool Communicator::shares_cpu_with(int peer) const {
  std::atomic<int>& own = ranks_[rank_].waited_on;
  const int cpu = sched_getcpu() + 1;
  if (own.load(std::memory_order_relaxed) != cpu) own.store(cpu, std::memory_order_relaxed);
  return ranks_[peer].waited_on.load(std::memory_order_relaxed) == cpu;
}

void Communicator::fail(const Error& error) {
  if (roster_.in_forked_child()) return;
  roster_.report(error);
  for (auto& channel : header_->channels) channel.bell.ring();
}

void Communicator::abort() {
  const int name = roster_.name(rank_);
  fail(Error(ErrorKind::kPeerLost,
             concat("Rank ", name, " aborted the group, by Group.abort() or an uncaught error."),
             {name}));
}

void Communicator::fail_for_memory(std::string_view call, std::string_view purpose) {
  const int name = roster_.name(rank_);
  const std::string message =
      concat("In ", call, ", rank ", name, " ran out of memory (for ", purpose,
             "). Check `ulimit -v`, or use less. ", kOutOfStepMessage);
  fail(Error(ErrorKind::kPeerLost, message, {name}));
  throw Error(ErrorKind::kRefused, message);
}

void Communicator::close() {
  if (roster_.in_forked_child() || closed_.exchange(true)) return;
  roster_.leave();
  bell().ring();
}

void Communicator::check_usable() const {
  if (roster_.in_forked_child()) {
    throw Error(ErrorKind::kRefused,
                "This group belongs to the process that this one was forked from. Communicate in "
                "the parent, and not in a DataLoader worker or other forked child.");
  }
  if (roster_.faulted()) throw roster_.first_fault();
  if (closed_.load(std::memory_order_relaxed)) {
    throw Error(ErrorKind::kRefused, "This group is closed.");
  }
}

void Communicator::check_peers() {
  check_usable();
  for (int peer = 0; peer < size_; ++peer) {
    if (!roster_.has_died(peer)) continue;
    fail(roster_.loss_of(peer));
    throw roster_.first_fault();
  }
}

Exchange::Exchange(Communicator& communicator, const Call& call, Caller& caller)
    : group_(communicator), call_(call), caller_(caller), signature_(signature(call)) {
  group_.check_usable();
  if (group_.busy_.exchange(true, std::memory_order_acquire)) {
    throw Error(ErrorKind::kRefused, kBusyMessage);
  }
  prefetch_for_writing(&outbox());
  group_.ranks_[group_.rank_].recorder.record(call);
}

Exchange::~Exchange() { group_.busy_.store(false, std::memory_order_release); }

void Exchange::step() {
  if (opened_) return meet();
  opened_ = true;
  meet();
  for (int peer = 0; peer < group_.size_; ++peer) {
    if (peer != group_.rank_ && inbox(peer).signature != signature_) throw_mismatch();
  }
}

void Exchange::release_tensors() {
  meet();  // Its fence orders the reads of the tensors before the loads below.
  check_none_gave_up_by(group_.step_);
}

void Exchange::check_none_gave_up_by(uint64_t step) const {
  if (!group_.roster_.faulted()) return;
  for (int peer = 0; peer < group_.size_; ++peer) {
    const uint64_t abandoned_at = group_.ranks_[peer].abandoned_at.load(std::memory_order_relaxed);
    if (abandoned_at != 0 && abandoned_at <= step) throw group_.roster_.first_fault();
  }
}

void Exchange::meet() {
  Slot& slot = outbox();
  slot.offers_addresses = std::exchange(offers_addresses, false);
  slot.signature = signature_;
  std::memcpy(slot.inline_data, inline_data, sizeof inline_data);
  slot.step.store(static_cast<uint32_t>(++group_.step_), std::memory_order_release);
  const int missing = first_missing(0);
  if (missing < group_.size_) wait_for_peers(missing);
  // The last rank to arrive never sleeps, so there is always one to ring.
  group_.bell().ring();
}

int Exchange::first_missing(int from) const {
  // A slot cannot get ahead of this rank, so equality is enough, and survives the wrap.
  const uint32_t step = static_cast<uint32_t>(group_.step_);
  while (from < group_.size_ &&
         (from == group_.rank_ || inbox(from).step.load(std::memory_order_acquire) == step)) {
    ++from;
  }
  return from;
}

void Exchange::wait_for_peers(int missing) {
  Bell& bell = group_.bell();
  Pace pace(caller_, timeout(), group_.crowded_);
  bool slept = false, warned = false;
  try {
    while ((missing = first_missing(missing)) < group_.size_) {
      if (pace.stay_awake([&] { return group_.shares_cpu_with(missing); })) continue;
      const uint32_t armed = bell.arm();
      fail_if_hopeless(pace);
      if (first_missing(missing) == group_.size_) break;
      group_.set_waiting(slept = true);
      bell.sleep(armed, pace.nap());
      if (first_missing(missing) == group_.size_) break;
      caller_.poll();
      if (warned || pace.waited() < kWarnUnpairedAfter) continue;
      if (const int peer = first_missing_in_other_channel(); peer < group_.size_) {
        warned = true;
        caller_.warn(concat("Rank ", group_.roster_.name(group_.rank_), " waits in ",
                            kChannelNames[group_.channel_], "'s ", info(call_.collective).name,
                            " for rank ", group_.roster_.name(peer), ", which is blocked in ",
                            group_.last_call(peer), ". ", kUnpairedMessage));
      }
    }
    if (slept) group_.set_waiting(false);
  } catch (...) {
    group_.ranks_[group_.rank_].abandoned_at.store(group_.step_, std::memory_order_relaxed);
    const int name = group_.roster_.name(group_.rank_);
    // Counts only for an error from the caller: any other is already the group's fault.
    group_.fail(Error(ErrorKind::kPeerLost,
                      concat("Rank ", name, " was interrupted in ", info(call_.collective).name,
                             ", which leaves the group out of step. Make a new group."),
                      {name}));
    throw;
  }
}

// Each cause is seen first and the posts after it: a peer may finish this step and then go.
void Exchange::fail_if_hopeless(const Pace& pace) {
  const Roster& roster = group_.roster_;
  const bool faulted = roster.faulted(), expired = pace.expired();
  int lost = 0;
  while (lost < group_.size_ && !roster.has_left(lost)) ++lost;
  // Looking for deaths costs a system call a peer, so a short wait does without. A death comes
  // before a rank that has left, which may have left because of it.
  const bool look = expired || lost < group_.size_ || pace.is_long();
  for (int peer = 0; look && peer < group_.size_; ++peer) {
    if (roster.has_died(peer)) lost = peer;
  }
  if (!faulted && !expired && lost == group_.size_) return;

  const Error cause = lost < group_.size_ ? roster.loss_of(lost) : timeout_error();
  if (first_missing(0) == group_.size_) return;
  group_.fail(cause);
  throw roster.first_fault();
}

// The first awaited rank that is blocked in the other channel, or the size if there is none.
int Exchange::first_missing_in_other_channel() const {
  // If another thread of this rank is there too, the ranks use both channels on purpose.
  if (group_.other_channel(group_.rank_).is_waiting()) return group_.size_;
  int peer = first_missing(0);
  while (peer < group_.size_ && !group_.other_channel(peer).is_waiting()) {
    peer = first_missing(peer + 1);
  }
  return peer;
}

Error Exchange::timeout_error() const {
  const Roster& roster = group_.roster_;
  std::vector<int> missing;
  for (int peer = first_missing(0); peer < group_.size_; peer = first_missing(peer + 1)) {
    missing.push_back(roster.name(peer));
  }
  std::string message =
      concat("Rank ", roster.name(group_.rank_), " waited ", timeout().count(), " s for ",
             list_ranks(missing), " in ", info(call_.collective).name, ". ",
             first_missing_in_other_channel() < group_.size_
                 ? kUnpairedMessage
                 : "Find what holds them up, or raise the timeout of the group.",
             " Each rank's last call:");
  for (int peer = 0; peer < group_.size_; ++peer) {
    message += concat("\n  rank ", roster.name(peer), ": ", group_.last_call(peer));
  }
  return Error(ErrorKind::kTimeout, message, missing);
}

void Exchange::throw_mismatch() {
  // The description of a large pytree takes several steps. A part that fills its slot has a sequel.
  constexpr size_t kPartBytes = Slot::kBytes - 1;
  const std::string own = describe(call_);
  std::vector<std::string> descriptions(group_.size_);
  for (size_t at = 0, longest = kPartBytes; longest == kPartBytes; at += kPartBytes) {
    const std::string part = own.substr(std::min(at, own.size()), kPartBytes);
    std::memcpy(outbox().data, part.c_str(), part.size() + 1);
    meet();
    longest = 0;
    for (int peer = 0; peer < group_.size_; ++peer) {
      const std::string_view received = reinterpret_cast<const char*>(inbox(peer).data);
      descriptions[peer] += received;
      longest = std::max(longest, received.size());
    }
  }
  std::string message = explain_mismatch(descriptions, group_.roster_.names());
  message += " This rank's last calls:";
  for (const std::string& line : group_.ranks_[group_.rank_].recorder.recent(4)) {
    message += "\n  " + line;
  }
  throw Error(ErrorKind::kMismatch, message);
}

}  // namespace jtcoll
