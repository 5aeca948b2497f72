// Point-to-point messages among the ranks of one host.
//
// Each rank has one inbox: a ring of cells that any rank fills, and only its owner empties. So
// memory grows with the number of ranks and not of pairs. A message travels in one of two ways:
//
//   fits a cell   kWhole ->                        the send is done at once
//   larger        kOffer ->, <- kAccept, kData ->  the send waits for its receive
//
// The owner can therefore always empty its inbox, keeping only the kWhole and kOffer cells that no
// receive wants yet. Nothing moves by itself: each call below moves every pending transfer along.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "layout/blocks.h"
#include "messages/inbox.h"
#include "protocol/communicator.h"

namespace jtcoll {

inline constexpr int kAnySource = -1;

class Mailbox;

// One send or receive. The tensor's memory and the mailbox must outlive it.
class Transfer {
 public:
  enum Direction { kSend, kReceive };

  // A receive takes the first message with its tag from its peer, which may be kAnySource.
  // Unless it is `reported`, take_ended leaves it out.
  Transfer(Mailbox& mailbox, Direction direction, const Tensor& tensor, int peer, int64_t tag,
           Caller& caller, bool reported = true);
  ~Transfer() { cancel(); }
  Transfer(const Transfer&) = delete;

  // Counts this mailbox's transfers in the order of posting, which is the order of matching.
  uint64_t id() const { return id_; }
  // Whether it has ended, well or badly.
  bool done() const { return stage_.load(std::memory_order_acquire) == kDone; }
  // Returns done(), having waited at most `limit` for it.
  bool wait(Seconds limit, Caller& caller);
  // Once done: throws what went wrong, or returns the peer. A lost peer fails only the transfers
  // that need it, and it is for the caller to make that the group's fault.
  int outcome() const;
  // Once done: whether outcome would throw.
  bool failed() const { return error_.has_value(); }
  size_t bytes() const { return bytes_; }
  // Has take_ended include it, if it has not ended yet.
  void report();
  // Stops using the tensor. If the peer already counts on this transfer, the group fails.
  void cancel();
  // Whether the peer has yet to accept this send.
  bool unclaimed() const { return stage_.load(std::memory_order_relaxed) <= kOffered; }
  // Has a send read from `copy`, which holds the same elements, in place of its tensor.
  void redirect(const Tensor& copy);

 private:
  friend class Mailbox;

  enum Stage {
    kUnsent,     // A send, with nothing written yet.
    kOffered,    // A send that waits for kAccept.
    kStreaming,  // A send that writes kData.
    kUnmatched,  // A receive with no message yet.
    kAccepting,  // A receive that has to write kAccept.
    kFilling,    // A receive that waits for kData.
    kDone,
  };

  Mailbox& mailbox_;
  Blocks memory_;
  // Unlike memory_ and peer_, these may be read without the mutex.
  const size_t bytes_;
  const int asked_peer_;
  int peer_;
  Envelope envelope_;  // The tensor's, until a receive is matched and takes the message's.
  uint64_t id_ = 0;
  bool reported_ = false;
  size_t moved_ = 0;
  std::optional<Error> error_;
  std::atomic<Stage> stage_;
};

// One rank's end. Any number of threads may use it at once.
class Mailbox {
 public:
  explicit Mailbox(Communicator& group) : group_(group) {}

  int size() const { return group_.size(); }

  // These two spare a small message the cost of a Transfer, where no other is pending. They return
  // false, having done nothing, unless it can end well within a few microseconds.
  bool send_at_once(const Tensor& tensor, int peer, int64_t tag);
  bool receive_at_once(const Tensor& tensor, int peer, int64_t tag);

  // Returns the ids of the transfers that have ended since the last call, leaving out any that
  // ended as it was posted. If there are none yet, it waits at most `limit` for one.
  std::vector<uint64_t> take_ended(Seconds limit, Caller& caller);
  // Such as "recv from rank 1 with tag 0". Empty unless that rank has slept in
  // Transfer::wait, and no transfer has succeeded since.
  std::string awaited_by(int rank) const;
  // For the header of one of jtcoll's own messages. Numbers start at 1.
  int64_t new_number() { return numbered_.fetch_add(1, std::memory_order_relaxed) + 1; }

 private:
  friend class Transfer;

  // What a pending transfer waits for.
  enum Need { kRoom, kMessage, kAccept, kData };
  // Sorts transfers so that a cell finds its own without a search. The fields are the need, the
  // peer, the tag (for kMessage) or the message's number (for kAccept and kData), and the id.
  using Key = std::tuple<Need, int, int64_t, uint64_t>;
  static Key key_of(const Transfer& transfer);

  // A kWhole or kOffer cell that came before its receive.
  struct Early {
    Envelope envelope;
    std::vector<std::byte> data;
  };

  Inbox& inbox(int rank) const { return *reinterpret_cast<Inbox*>(group_.mailbox_area(rank)); }
  template <class Ready>
  bool wait_until(Ready ready, Seconds limit, Caller& caller, const Transfer* awaited);
  bool shares_cpu_with(int peer) const;

  // These need the mutex. Those that return a bool say whether anything moved.
  void post(Transfer& transfer, bool reported);
  void advance(Transfer& transfer, Transfer::Stage stage);
  Transfer* oldest(Need need, int peer, int64_t label) const;
  void match_early(Transfer& receive);
  bool pump();
  bool empty_inbox();
  void take(const Envelope& envelope, const std::byte* data);
  void match(Transfer& receive, const Envelope& envelope, const std::byte* data);
  bool write_cells(Transfer& transfer, bool& full);
  void end_hopeless(bool look_for_deaths);
  void end(Transfer& transfer);

  Communicator& group_;
  std::mutex mutex_;
  std::map<Key, Transfer*> pending_;
  std::map<std::tuple<int64_t, int, uint64_t>, Early>
      early_;                            // By tag, source and order of arrival.
  uint64_t seen_heads_[kMaxRanks] = {};  // See Inbox::push.
  uint64_t posted_ = 0, arrived_ = 0;
  std::vector<uint64_t> ended_;
  std::atomic<int64_t> numbered_ = 0;
  std::atomic<bool> any_ended_ = false;
};

}  // namespace jtcoll
