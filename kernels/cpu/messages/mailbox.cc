#include "messages/mailbox.h"

#include <algorithm>
#include <bitset>

#include "messages/tags.h"

namespace jtcoll {
namespace {

static_assert(sizeof(Inbox) <= Communicator::kMailboxBytes);

std::string describe_contents(const Envelope& envelope) {
  const DTypeInfo& dtype = info(envelope.dtype);
  return concat(envelope.bytes / dtype.bytes, " elements of ", dtype.name);
}

// What a rank waits for, as one word that is never zero.
struct Awaited {
  int64_t tag : 46;
  int64_t peer : 16;
  uint64_t sends : 1;
  uint64_t present : 1 = true;
};

}  // namespace

Transfer::Transfer(Mailbox& mailbox, Direction direction, const Tensor& tensor, int peer,
                   int64_t tag, Caller& caller, bool reported)
    : mailbox_(mailbox),
      memory_(tensor, 0, 1),
      bytes_(memory_.block_bytes()),
      asked_peer_(peer),
      peer_(peer),
      envelope_{.kind = Envelope::kWhole,
                .dtype = tensor.dtype,
                .source = static_cast<int16_t>(mailbox.group_.rank()),
                .tag = tag,
                .number = 0,
                .bytes = memory_.block_bytes()},
      stage_(direction == kSend ? kUnsent : kUnmatched) {
  const Communicator& group = mailbox.group_;
  if (peer >= group.size() || peer < (direction == kSend ? 0 : kAnySource)) {
    throw Error(ErrorKind::kBadValue,
                concat("The peer, ", peer, ", is not one of ", group.size(), " ranks."));
  }
  if (direction == kReceive && envelope_.bytes > 0 && memory_.may_repeat_elements()) {
    throw Error(ErrorKind::kBadValue,
                "recv: several elements of the tensor share one address, as after expand(). Pass "
                "a tensor with memory of its own.");
  }
  group.check_usable();
  if (bytes_ > Cell::kBytes) caller.let_others_run();
  const std::lock_guard lock(mailbox.mutex_);
  mailbox.post(*this, reported);
}

bool Transfer::wait(Seconds limit, Caller& caller) {
  if (!done() && bytes_ > Cell::kBytes) caller.let_others_run();
  return mailbox_.wait_until([&] { return done(); }, limit, caller, this);
}

int Transfer::outcome() const {
  if (error_) throw *error_;
  return peer_;
}

void Transfer::cancel() {
  Communicator& group = mailbox_.group_;
  if (done() || group.roster().in_forked_child()) return;
  const std::lock_guard lock(mailbox_.mutex_);
  if (done()) return;
  if (stage_ != kUnsent && stage_ != kUnmatched) {
    const int name = group.roster().name(group.rank());
    group.fail(Error(ErrorKind::kPeerLost,
                     concat("Rank ", name, " gave up on a message in mid-flight. Wait for every ",
                            "isend and irecv before the process or the group ends."),
                     {name}));
  }
  error_.emplace(ErrorKind::kRefused, "The transfer was cancelled.");
  mailbox_.end(*this);
}

void Transfer::report() {
  const std::lock_guard lock(mailbox_.mutex_);
  reported_ = true;
}

void Transfer::redirect(const Tensor& copy) {
  const std::lock_guard lock(mailbox_.mutex_);
  memory_ = Blocks(copy, 0, 1);
}

bool Mailbox::send_at_once(const Tensor& tensor, int peer, int64_t tag) {
  const Blocks memory(tensor, 0, 1);
  const size_t bytes = memory.block_bytes();
  group_.check_usable();
  if (bytes > Cell::kBytes || group_.roster().has_left(peer)) return false;
  const std::lock_guard lock(mutex_);
  return pending_.empty() && inbox(peer).push(group_.rank(), seen_heads_[peer], [&](Cell& cell) {
    cell.envelope = {
        Envelope::kWhole, tensor.dtype, static_cast<int16_t>(group_.rank()), tag, 0, bytes};
    memory.read(0, 0, bytes, cell.data);
  });
}

bool Mailbox::receive_at_once(const Tensor& tensor, int peer, int64_t tag) {
  constexpr int kMostSpins = 128;
  const Blocks memory(tensor, 0, 1);
  const size_t bytes = memory.block_bytes();
  group_.check_usable();
  if (bytes > Cell::kBytes) return false;
  const std::lock_guard lock(mutex_);
  Inbox& own = inbox(group_.rank());
  if (!pending_.empty() || !early_.empty() || own.awaited.load(std::memory_order_relaxed))
    return false;
  for (int spins = group_.crowded() ? 0 : kMostSpins; spins > 0 && !own.front(); --spins) relax();
  const Cell* const cell = own.front();
  if (!cell) return false;
  const Envelope& came = cell->envelope;
  if (came.kind != Envelope::kWhole || came.source != peer || came.tag != tag ||
      came.dtype != tensor.dtype || came.bytes != bytes)
    return false;
  memory.write(0, 0, bytes, cell->data);
  own.pop([&](int writer) { inbox(writer).bell.ring(); });
  return true;
}

std::vector<uint64_t> Mailbox::take_ended(Seconds limit, Caller& caller) {
  caller.let_others_run();
  wait_until([&] { return any_ended_.load(std::memory_order_relaxed); }, limit, caller, nullptr);
  const std::lock_guard lock(mutex_);
  any_ended_.store(false, std::memory_order_relaxed);
  return std::exchange(ended_, {});
}

std::string Mailbox::awaited_by(int rank) const {
  if (rank < 0 || rank >= group_.size()) throw Error(ErrorKind::kBadValue, "No such rank.");
  const auto awaited = std::bit_cast<Awaited>(inbox(rank).awaited.load(std::memory_order_relaxed));
  if (!awaited.present) return {};
  const std::string peer =
      awaited.peer == kAnySource ? "any rank" : concat("rank ", group_.roster().name(awaited.peer));
  return concat(awaited.sends ? "send to " : "recv from ", peer, " ", describe_tag(awaited.tag));
}

template <class Ready>
bool Mailbox::wait_until(Ready ready, Seconds limit, Caller& caller, const Transfer* awaited) {
  if (ready()) return true;
  if (group_.roster().in_forked_child()) group_.check_usable();
  Inbox& own = inbox(group_.rank());
  const auto locked = [&](auto action) {
    const std::lock_guard lock(mutex_);
    return action();
  };
  const Clock::time_point start = Clock::now();
  const auto left = [&] { return limit - Seconds(Clock::now() - start); };
  const auto in_the_way = [&] {
    return shares_cpu_with(awaited ? awaited->asked_peer_ : kAnySource);
  };

  for (std::optional<Pace> pace; !ready();) {
    if (!pace) pace.emplace(caller, left(), group_.crowded());
    if (locked([&] { return pump(); })) {
      if (left() <= Seconds(0)) break;
      pace.reset();
      continue;
    }
    if (limit > Seconds(0) && pace->stay_awake(in_the_way)) continue;
    const bool expired = left() <= Seconds(0);
    const uint32_t armed = own.bell.arm();
    const bool moved = locked([&] {
      // Looking for deaths costs a system call a peer, so a short wait does without.
      end_hopeless(expired || pace->is_long());
      if (awaited && !awaited->done()) {
        const Awaited word = {awaited->envelope_.tag, static_cast<int16_t>(awaited->peer_),
                              awaited->stage_ < Transfer::kUnmatched};
        own.awaited.store(std::bit_cast<uint64_t>(word), std::memory_order_relaxed);
      }
      return pump();
    });
    if (!moved && !expired && !ready()) own.bell.sleep(armed, pace->nap());
    if (expired) break;
    if (!moved && !ready()) caller.poll();
  }
  return ready();
}

bool Mailbox::shares_cpu_with(int peer) const {
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank() || (rank != peer && peer != kAnySource)) continue;
    if (group_.shares_cpu_with(rank)) return true;
  }
  return false;
}

Mailbox::Key Mailbox::key_of(const Transfer& transfer) {
  const Envelope& envelope = transfer.envelope_;
  switch (transfer.stage_) {
    case Transfer::kUnmatched:
      return {kMessage, transfer.peer_, envelope.tag, transfer.id_};
    case Transfer::kOffered:
      return {kAccept, transfer.peer_, envelope.number, transfer.id_};
    case Transfer::kFilling:
      return {kData, transfer.peer_, envelope.number, transfer.id_};
    default:
      return {kRoom, transfer.peer_, 0, transfer.id_};
  }
}

void Mailbox::advance(Transfer& transfer, Transfer::Stage stage) {
  auto node = pending_.extract(key_of(transfer));
  transfer.stage_ = stage;
  node.key() = key_of(transfer);
  pending_.insert(std::move(node));
}

Transfer* Mailbox::oldest(Need need, int peer, int64_t label) const {
  const auto found = pending_.lower_bound({need, peer, label, 0});
  const bool fits = found != pending_.end() && found->first < Key{need, peer, label + 1, 0};
  return fits ? found->second : nullptr;
}

void Mailbox::post(Transfer& transfer, bool reported) {
  transfer.envelope_.number = transfer.id_ = ++posted_;
  pending_.emplace(key_of(transfer), &transfer);
  if (transfer.stage_ == Transfer::kUnmatched) {
    match_early(transfer);
  } else if (group_.roster().has_left(transfer.peer_)) {
    transfer.error_ = group_.roster().loss_of(transfer.peer_);
    return end(transfer);
  }
  pump();
  transfer.reported_ = reported;
}

void Mailbox::match_early(Transfer& receive) {
  const int64_t tag = receive.envelope_.tag;
  const bool any = receive.peer_ == kAnySource;
  auto first = early_.end();
  // Visits the oldest message with this tag from each source that the receive allows.
  for (auto each = early_.lower_bound({tag, receive.peer_, 0}); each != early_.end();) {
    const auto [its_tag, source, arrival] = each->first;
    if (its_tag != tag || (!any && source != receive.peer_)) break;
    if (first == early_.end() || arrival < std::get<2>(first->first)) first = each;
    each = early_.lower_bound({tag, source + 1, 0});
  }
  if (first == early_.end()) return;
  match(receive, first->second.envelope, first->second.data.data());
  early_.erase(first);
}

bool Mailbox::pump() {
  if (pending_.empty() || group_.roster().faulted()) return false;
  bool moved = empty_inbox();
  for (auto next = pending_.begin(); next != pending_.end() && std::get<0>(next->first) == kRoom;) {
    Transfer& transfer = *next->second;
    const Key key = next->first;
    bool full = false;
    moved |= write_cells(transfer, full);
    // Once a rank's inbox is found full, later sends to it must not overtake.
    next = pending_.upper_bound(full ? Key{kRoom, std::get<1>(key), 1, 0} : key);
  }
  return moved;
}

bool Mailbox::empty_inbox() {
  Inbox& own = inbox(group_.rank());
  int taken = 0;
  // What nothing waits for stays in the inbox, which spares it a copy and holds back its sender.
  for (const Cell* cell; taken < Inbox::kCells && !pending_.empty() && (cell = own.front());) {
    take(cell->envelope, cell->data);
    own.pop([&](int writer) { inbox(writer).bell.ring(); });
    ++taken;
  }
  return taken > 0;
}

void Mailbox::take(const Envelope& envelope, const std::byte* data) {
  const bool opens = envelope.kind == Envelope::kWhole || envelope.kind == Envelope::kOffer;
  Transfer* found;
  if (opens) {
    found = oldest(kMessage, envelope.source, envelope.tag);
    Transfer* const from_any = oldest(kMessage, kAnySource, envelope.tag);
    if (from_any && (!found || from_any->id_ < found->id_)) found = from_any;
  } else {
    found = oldest(envelope.kind == Envelope::kData ? kData : kAccept, envelope.source,
                   envelope.number);
  }
  if (!found) {
    const size_t bytes = envelope.kind == Envelope::kWhole ? envelope.bytes : 0;
    if (opens)
      early_[{envelope.tag, envelope.source, ++arrived_}] = {envelope, {data, data + bytes}};
    return;
  }
  Transfer& transfer = *found;
  if (opens) return match(transfer, envelope, data);
  if (envelope.kind == Envelope::kAccept) return advance(transfer, Transfer::kStreaming);
  const size_t bytes = std::min(Cell::kBytes, envelope.bytes - transfer.moved_);
  if (!transfer.error_) transfer.memory_.write(0, transfer.moved_, bytes, data);
  transfer.moved_ += bytes;
  if (transfer.moved_ == envelope.bytes) end(transfer);
}

// A message that does not fit is still taken, so that later ones meet the right receives.
void Mailbox::match(Transfer& receive, const Envelope& envelope, const std::byte* data) {
  if (envelope.dtype != receive.envelope_.dtype || envelope.bytes != receive.envelope_.bytes) {
    const Roster& roster = group_.roster();
    receive.error_.emplace(
        ErrorKind::kMismatch,
        concat("Rank ", roster.name(envelope.source), " sent ", describe_contents(envelope), " ",
               describe_tag(envelope.tag), ", but rank ", roster.name(group_.rank()),
               " receives into ", describe_contents(receive.envelope_),
               ". The message was dropped, and the tensor was not changed."));
  }
  pending_.erase(key_of(receive));
  receive.peer_ = envelope.source;
  receive.envelope_ = envelope;
  if (envelope.kind == Envelope::kOffer) {
    receive.stage_ = Transfer::kAccepting;
    pending_.emplace(key_of(receive), &receive);
    return;
  }
  if (!receive.error_ && envelope.bytes > 0) receive.memory_.write(0, 0, envelope.bytes, data);
  end(receive);
}

bool Mailbox::write_cells(Transfer& transfer, bool& full) {
  const size_t total = transfer.envelope_.bytes;
  const auto write = [&](Envelope::Kind kind, size_t bytes) {
    const bool written =
        inbox(transfer.peer_).push(group_.rank(), seen_heads_[transfer.peer_], [&](Cell& cell) {
          cell.envelope = transfer.envelope_;
          cell.envelope.kind = kind;
          cell.envelope.source = static_cast<int16_t>(group_.rank());
          if (bytes > 0) transfer.memory_.read(0, transfer.moved_, bytes, cell.data);
        });
    full = !written;
    if (written) transfer.moved_ += bytes;
    return written;
  };
  // Writes a cell with none of the message in it, and goes on to the next stage.
  const auto tell = [&](Envelope::Kind kind, Transfer::Stage next) {
    if (!write(kind, 0)) return false;
    advance(transfer, next);
    return true;
  };

  switch (transfer.stage_) {
    case Transfer::kUnsent:
      if (total > Cell::kBytes) return tell(Envelope::kOffer, Transfer::kOffered);
      if (!write(Envelope::kWhole, total)) return false;
      end(transfer);
      return true;
    case Transfer::kAccepting:
      return tell(Envelope::kAccept, Transfer::kFilling);
    case Transfer::kStreaming:
      for (int cells = 0; cells < Inbox::kCells; ++cells) {
        if (!write(Envelope::kData, std::min(Cell::kBytes, total - transfer.moved_))) {
          return cells > 0;
        }
        if (transfer.moved_ == total) {
          end(transfer);
          break;
        }
      }
      return true;
    default:
      return false;
  }
}

// A loss is seen first and the inbox after it: a peer may send its last message and then go.
void Mailbox::end_hopeless(bool look_for_deaths) {
  const Roster& roster = group_.roster();
  std::bitset<kMaxRanks> gone;
  int dead = -1, left = -1;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (roster.has_left(peer)) gone.set(left = peer);
  }
  // A death comes before a rank that has left, which may have left because of it.
  for (int peer = 0; (look_for_deaths || left >= 0) && peer < group_.size(); ++peer) {
    if (roster.has_died(peer)) gone.set(dead = peer);
  }
  Inbox& own = inbox(group_.rank());
  const uint64_t claimed = own.claimed();
  pump();
  const bool caught_up = own.popped() >= claimed;
  if (const int writer = own.front_writer(); writer >= 0 && gone[writer] && !own.front()) {
    group_.fail(roster.loss_of(writer));  // Its half-written cell blocks the inbox for good.
  }

  std::optional<Error> refusal;
  try {
    group_.check_usable();
  } catch (const Error& error) {
    refusal = error;
  }
  if (!refusal && gone.none()) return;
  // Any source is hopeless once a rank has died, or all the others have left.
  const bool alone = static_cast<int>(gone.count()) == group_.size() - 1;
  const int lost_to_any = dead < 0 && alone ? left : dead;
  for (auto next = pending_.begin(); next != pending_.end();) {
    Transfer& transfer = *next++->second;
    const int lost = transfer.peer_ == kAnySource ? lost_to_any : transfer.peer_;
    if (!refusal && !(caught_up && lost >= 0 && gone[lost])) continue;
    transfer.error_ = refusal ? *refusal : roster.loss_of(lost);
    end(transfer);
  }
}

void Mailbox::end(Transfer& transfer) {
  pending_.erase(key_of(transfer));
  if (transfer.reported_) {
    ended_.push_back(transfer.id_);
    any_ended_.store(true, std::memory_order_relaxed);
  }
  Inbox& own = inbox(group_.rank());
  if (!transfer.error_ && own.awaited.load(std::memory_order_relaxed)) {
    own.awaited.store(0, std::memory_order_relaxed);
  }
  // Another thread may destroy the transfer as soon as this store is seen.
  transfer.stage_.store(Transfer::kDone, std::memory_order_release);
  own.bell.ring();  // That thread may be asleep.
}

}  // namespace jtcoll
