#include "protocol/collectives.h"

#include <algorithm>
#include <cstring>

#include "layout/stream.h"
#include "protocol/peer_memory.h"
#include "simd/cache.h"

namespace jtcoll {
namespace {

// Below this, copying costs less than the extra step that reading in place needs.
constexpr size_t kInPlaceFromBytes = 4 * 1024;
// One-shot saves a step, and costs each rank a read of every peer's whole input.
constexpr size_t kOneShotUpToBytesRead = 8 * 1024;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Where a rank's tensors lie in symmetric memory. An identity of zero means that one does not.
struct Offer {
  struct Place {
    uint64_t identity, offset;
  } input, output;
  uint64_t address;  // The input's, if this rank can take part in a single copy, or else zero.
};
static_assert(sizeof(Offer) <= Slot::kInlineBytes);

class Runner {
 public:
  Runner(Communicator& communicator, const Plan& plan, Caller& caller)
      : exchange_(communicator, plan.call(), caller),
        algorithm_(caller.algorithm),
        plan_(plan),
        call_(plan.call()),
        rank_(communicator.rank()),
        size_(communicator.size()),
        bytes_(plan.bytes()),
        stream_(plan, exchange_.scratch(), outgrows_cache()) {}

  void run() {
    choose_and_run();
    stream_.flush();
  }

 private:
  void choose_and_run() {
    if (bytes_ == 0 || changes_nothing()) return exchange_.step();
    if (bytes_ >= kInPlaceFromBytes && size_ > 1) offer_addresses();
    // There is no default, so that the compiler warns of a new collective that is missing here.
    switch (call_.collective) {
      case Collective::kAllReduce:
        if (outputs_in_place_) return all_reduce_in_place();
        if (!in_place_ && bytes_ * (size_ - 1) <= kOneShotUpToBytesRead) return relay();
        return all_reduce_in_two_shots();
      case Collective::kReduceScatter:
      case Collective::kAllGather:
      case Collective::kAllToAll:
      case Collective::kBroadcast:
      case Collective::kPermute:
        if (in_place_) return pull();
        if (all_lend_ && copy_once()) return;
        return relay();
      case Collective::kBarrier:
        break;
    }
    throw Error(ErrorKind::kRefused, concat("This engine has no ", info(call_.collective).name,
                                            " of tensors. Use another backend."));
  }

  // Algorithms.

  // Every rank sends a chunk to those that need it, and takes what it needs from the others.
  void relay() {
    const bool splits = info(call_.collective).splits, sends = has_audience();
    const size_t padded = round_up(bytes_, kLargestElement);
    const bool tiny = padded * (splits ? size_ : 1) <= Slot::kInlineBytes;
    const bool by_lane = !tiny && (splits || size_ == 2);
    algorithm_ = tiny ? "one shot, beside the flag" : "one shot, staged";
    const size_t room = by_lane ? exchange_.lane_bytes() : Slot::kBytes;
    const size_t width =
        call_.collective == Collective::kBroadcast ? room : std::min(room, exchange_.chunk_bytes());
    const auto place_for = [&](int peer) {
      if (by_lane) return exchange_.lane(peer);
      return tiny ? exchange_.inline_data + (splits ? peer * padded : 0) : exchange_.outbox().data;
    };
    const auto sent_by = [&](int peer) -> const std::byte* {
      if (by_lane) return exchange_.lane(peer);
      const Slot& slot = exchange_.inbox(peer);
      return tiny ? slot.inline_data + (splits ? rank_ * padded : 0) : slot.data;
    };
    for (size_t begin = 0; begin < bytes_; begin += width) {
      const Range range = clip(begin, width);
      step([&] {
        if (splits) {
          for_each_peer([&](int peer) { stream_.pack(range, peer, place_for(peer)); });
        } else if (sends) {
          stream_.pack(range, 0, place_for(next_rank()), sends_by_memory());
        }
      });
      for_each_peer([&](int peer) { sources_[peer] = sent_by(peer); });
      receive(range);
    }
  }

  // Every rank takes what it needs straight from the others' symmetric inputs.
  void pull() {
    algorithm_ = "one shot, from symmetric inputs";
    const size_t own_block = info(call_.collective).splits ? rank_ * bytes_ : 0;
    for (size_t begin = 0; begin < bytes_; begin += exchange_.chunk_bytes()) {
      for (int peer = 0; peer < size_; ++peer) sources_[peer] = inputs_[peer] + own_block + begin;
      receive(clip(begin, exchange_.chunk_bytes()));
    }
    release_tensors();
  }

  // Every rank has the kernel copy what it needs from the others' private inputs. If any is
  // refused, they all return false, with their inputs as they were.
  bool copy_once() {
    algorithm_ = "one copy, by the kernel";
    const Blocks& output = plan_.leaves()[0].output;
    bool refused = false;
    for_each_peer([&](int peer) {
      refused =
          refused || !read_peer_memory(exchange_.roster(), peer, addresses_[peer] + rank_ * bytes_,
                                       output.start(peer), bytes_);
    });
    stream_.copy_own({0, bytes_}, rank_, rank_);
    exchange_.inline_data[0] = std::byte{refused};
    release_tensors();
    for_each_peer(
        [&](int peer) { refused |= exchange_.inbox(peer).inline_data[0] != std::byte{0}; });
    exchange_.single_copy_refused() = refused;
    return !refused;
  }

  // Each rank reduces its share of a chunk, and sends the result back down the same lanes.
  void all_reduce_in_two_shots() {
    algorithm_ = in_place_ ? "two shots, from symmetric inputs" : "two shots, staged";
    const size_t width = std::min({even_share(), exchange_.lane_bytes(), exchange_.chunk_bytes()});
    const size_t chunk = width * size_;
    for (size_t begin = 0; begin < bytes_; begin += chunk) {
      const auto share = [&](int rank) { return clip(begin + rank * width, width); };
      const Range own = share(rank_);
      if (!in_place_) {
        step([&] {
          for_each_peer([&](int peer) { stream_.pack(share(peer), 0, exchange_.lane(peer)); });
        });
      }
      for_each_peer([&](int peer) {
        sources_[peer] = in_place_ ? inputs_[peer] + own.begin : exchange_.lane(peer);
      });
      std::byte* const result = exchange_.lane(next_rank());
      reduce(own, 0, result);
      for_each_peer([&](int peer) {
        if (peer != next_rank()) stream_.copy(exchange_.lane(peer), result, own.end - own.begin);
      });
      if (in_place_ && begin + chunk >= bytes_) {
        release_tensors();
      } else {
        flush_and_step();
      }
      for_each_peer([&](int peer) { stream_.unpack(share(peer), 0, exchange_.lane(peer)); });
    }
  }

  // Each rank reduces its share straight from every input into every output.
  void all_reduce_in_place() {
    algorithm_ = "in place, on symmetric tensors";
    constexpr size_t kStaysInL1 = 8 * 1024;
    stream_.keep_outputs_cached();  // The peers' copies are made from this rank's.
    const Range own = clip(rank_ * even_share(), even_share());
    const size_t width = size_ == 2 ? exchange_.chunk_bytes() : kStaysInL1;
    for (size_t begin = own.begin; begin < own.end; begin += width) {
      exchange_.check_tensors_are_lent();
      const Range range = {begin, std::min(begin + width, own.end)};
      for_each_peer([&](int peer) { sources_[peer] = inputs_[peer] + begin; });
      reduce(range, 0, outputs_[next_rank()] + begin);
      for_each_peer([&](int peer) {
        if (peer == next_rank()) return;
        std::memcpy(outputs_[peer] + begin, outputs_[rank_] + begin, range.end - begin);
      });
    }
    release_tensors();
  }

  // Steps.

  // A rank whose input can be read in place spends the first step on its address, and sends no
  // data.
  void offer_addresses() {
    if (plan_.leaves().size() != 1) return;
    const Leaf& leaf = plan_.leaves()[0];
    const bool overwrites_what_peers_read =
        (call_.collective == Collective::kAllToAll || call_.collective == Collective::kPermute) &&
        leaf.input.extent().overlaps(leaf.output.extent());
    if (overwrites_what_peers_read) return;
    const auto input = locate(leaf.input);
    const bool lends = single_copy_pays() && leaf.input.packed() && leaf.output.contiguous();
    if (!input && !lends) return;
    const auto output = call_.collective == Collective::kAllReduce ? locate(leaf.output) : nullptr;
    const Offer own = {place(input.get(), leaf.input), place(output.get(), leaf.output),
                       lends ? reinterpret_cast<uint64_t>(leaf.input.start(0)) : 0};
    exchange_.offers_addresses = true;
    std::memcpy(exchange_.inline_data, &own, sizeof own);
    exchange_.step();

    // The tensors keep both segments mapped.
    in_place_ = input != nullptr;
    outputs_in_place_ = output != nullptr;
    all_lend_ = true;
    for (int peer = 0; peer < size_; ++peer) {
      Offer theirs = {};
      const Slot& slot = exchange_.inbox(peer);
      if (slot.offers_addresses) std::memcpy(&theirs, slot.inline_data, sizeof theirs);
      in_place_ &= theirs.input.identity == own.input.identity;
      outputs_in_place_ &= in_place_ && theirs.output.identity == own.output.identity;
      if (in_place_) inputs_[peer] = input->data() + theirs.input.offset;
      if (outputs_in_place_) outputs_[peer] = output->data() + theirs.output.offset;
      all_lend_ &= (addresses_[peer] = theirs.address) != 0;
    }
  }

  // In all_to_all each byte has one reader and every core is busy, so staging is all extra work.
  // The kernel's stores do not bypass the caches, which is what the largest calls need.
  bool single_copy_pays() const {
    return call_.collective == Collective::kAllToAll && bytes_ >= kSingleCopyFromBytes &&
           !outgrows_cache() && !exchange_.single_copy_refused();
  }

  static std::shared_ptr<Segment> locate(const Blocks& blocks) {
    return blocks.packed() ? Segment::containing(blocks.start(0)) : nullptr;
  }

  static Offer::Place place(const Segment* segment, const Blocks& blocks) {
    if (!segment) return {};
    return {segment->shape().identity, static_cast<uint64_t>(blocks.start(0) - segment->data())};
  }

  template <class Fill>
  void step(const Fill& fill) {
    const bool first = !exchange_.opened();
    fill();
    flush_and_step();
    if (!first || bytes_ < kInPlaceFromBytes) return;
    bool offered = false;
    for_each_peer([&](int peer) { offered |= exchange_.inbox(peer).offers_addresses; });
    if (!offered) return;
    // Only some ranks offered addresses. Those ranks now send data, so the rest send theirs again.
    fill();
    flush_and_step();
  }

  void flush_and_step() {
    stream_.flush();
    exchange_.step();
  }

  void release_tensors() {
    stream_.flush();
    exchange_.release_tensors();
  }

  // Results.

  // Writes the result for `range`, given each peer's data for it in sources_.
  void receive(Range range) {
    const int own_block = info(call_.collective).splits ? rank_ : 0;
    if (info(call_.collective).reduces) return reduce(range, own_block, nullptr);
    if (info(call_.collective).joins) {
      stream_.copy_own(range, own_block, rank_);
      return for_each_peer([&](int peer) { stream_.unpack(range, peer, sources_[peer]); });
    }
    const int source =
        call_.collective == Collective::kBroadcast ? call_.root : call_.sources[rank_];
    if (source == rank_) return stream_.copy_own(range, 0, 0);
    if (source >= 0) return stream_.unpack(range, 0, sources_[source]);
    stream_.write_zeros(range);
  }

  void reduce(Range range, int block, std::byte* copy) {
    stream_.reduce(range, block, std::span(sources_, size_), rank_, copy);
  }

  // A call on one rank, in place.
  bool changes_nothing() const {
    if (size_ > 1 || (call_.collective == Collective::kPermute && call_.sources[0] < 0))
      return false;
    return std::ranges::all_of(plan_.leaves(), [](const Leaf& leaf) {
      return leaf.input.start(0) == leaf.output.start(0) && leaf.input.same_strides(leaf.output);
    });
  }

  // Whether the output would fill half of this rank's share of the last-level cache.
  bool outgrows_cache() const {
    return bytes_ > Slot::kBytes &&
           2 * bytes_ * (info(call_.collective).joins ? size_ : 1) >= cache_bytes_per_rank(size_);
  }

  // Geometry.

  // Each rank starts with the next, so that they do not all read one slot at once.
  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for (int peer = rank_ + 1; peer < size_; ++peer) visit(peer);
    for (int peer = 0; peer < rank_; ++peer) visit(peer);
  }

  // Where data goes one way, the writer has to take each line back from its readers' caches.
  // Between cores that share none, that costs three times as much as writing around the caches.
  // Between two that share one, it costs half as much.
  bool sends_by_memory() const {
    return call_.collective == Collective::kBroadcast && (size_ > 2 || !cores_share_a_cache());
  }

  bool has_audience() const {
    if (call_.collective == Collective::kBroadcast) return rank_ == call_.root && size_ > 1;
    if (call_.collective != Collective::kPermute) return size_ > 1;
    return call_.sources[rank_] != rank_ && std::ranges::count(call_.sources, rank_) > 0;
  }

  Range clip(size_t begin, size_t bytes) const {
    return {std::min(begin, bytes_), std::min(begin + bytes, bytes_)};
  }
  size_t even_share() const { return round_up((bytes_ + size_ - 1) / size_, kCacheLine); }
  int next_rank() const { return rank_ + 1 < size_ ? rank_ + 1 : 0; }

  Exchange exchange_;
  const char*& algorithm_;
  const Plan& plan_;
  const Call& call_;
  const int rank_, size_;
  const size_t bytes_;
  Stream stream_;
  bool in_place_ = false, outputs_in_place_ = false;  // Every rank's is symmetric.
  bool all_lend_ = false;                             // Every rank can take part in a single copy.
  uint64_t addresses_[kMaxRanks];
  const std::byte* inputs_[kMaxRanks];
  std::byte* outputs_[kMaxRanks];
  const std::byte* sources_[kMaxRanks];
};

}  // namespace

void run(Communicator& communicator, Plan& plan, Caller& caller) {
  if (plan.bytes() >= kLongCallBytes) caller.let_others_run();
  try {
    plan.protect_inputs();
  } catch (const std::bad_alloc&) {
    communicator.fail_for_memory(info(plan.call().collective).name,
                                 "a copy of x, as out overlaps it");
  }
  const KeepSubnormals keep_subnormals;
  Runner(communicator, plan, caller).run();
}

void agree(Communicator& communicator, const Call& call, Caller& caller) {
  Exchange(communicator, call, caller).step();
}

}  // namespace jtcoll
