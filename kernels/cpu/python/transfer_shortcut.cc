// The usual send, recv and ragged_all_to_all, on one plain CPU tensor, with no Python in between.
//
// Each returns its result, or None if it has declined before communicating. A message handles no
// timeout, fault or Ctrl-C here. If it goes wrong or takes long, or if ragged sizes are wrong, the
// call returns what it has so far in a list, from which jtcoll/_ops/transfers/take_over.py goes on.
#include <cstring>
#include <numeric>

#include "mailbox.h"
#include "messages/tags.h"
#include "observers.h"
#include "protocol/collectives.h"
#include "protocol/ragged.h"
#include "shortcut.h"

namespace jtcoll::python {
namespace {

constexpr Seconds kLongestWait{0.02};
constexpr Seconds kWaitForReceiver{100e-6};
constexpr int64_t kUnknownRows = -1, kMostRows = int64_t{1} << 48;

PyObject* mailbox_attribute;
nb::handle mailbox_type;
nb::handle float_scalar, int_vector;  // Tensors of the kinds that calls return. Never released.

// A signal waits for Python, which knows how to give up on a message.
class UninterruptedCaller final : public Caller {
 public:
  void let_others_run() override { python_.let_others_run(); }
  void poll() override {}
  void warn(const std::string& text) override { python_.warn(text); }

 private:
  PythonCaller python_;
};

// The transfers of one call.
class Parts {
 public:
  explicit Parts(nb::object holder) : holder_(std::move(holder)) {}

  Mailbox& mailbox() const { return *nb::inst_ptr<Mailbox>(holder_); }

  // `owner` is the tensor that holds the memory of `view`.
  void post(Transfer::Direction direction, nb::handle owner, const Tensor& view, int peer,
            int64_t tag, Caller& caller) {
    const bool ended = direction == Transfer::kSend ? mailbox().send_at_once(view, peer, tag)
                                                    : mailbox().receive_at_once(view, peer, tag);
    if (!ended) add(direction, owner, view, peer, tag, caller, nullptr);
  }

  void send(MessageHeader header, int peer, int64_t tag, Caller& caller) {
    if (mailbox().send_at_once(header.as_tensor(), peer, tag)) return;
    auto kept = std::make_unique<MessageHeader>(header);
    const Tensor bytes = kept->as_tensor();
    add(Transfer::kSend, {}, bytes, peer, tag, caller, std::move(kept));
  }

  // Whether the last send has ended or been accepted, after a short wait.
  bool is_claimed(Caller& caller) {
    if (parts_.empty()) return true;
    Transfer& last = *parts_.back().transfer;
    return last.wait(kWaitForReceiver, caller) || !last.unclaimed();
  }

  // Returns whether all have succeeded.
  bool wait(Caller& caller) {
    return std::ranges::all_of(parts_, [&](Part& part) {
      return part.transfer->wait(kLongestWait, caller) && !part.transfer->failed();
    });
  }

  // Gives each transfer to Python, with the arguments of `Messages.adopt`. It needs the GIL.
  nb::list hand_over() {
    nb::list handed;
    for (Part& part : parts_) {
      part.transfer->report();
      const nb::object tensor = part.owner ? nb::borrow(part.owner) : nb::none();
      OwnedTransfer owned = {holder_, tensor, std::move(part.header), std::move(part.transfer)};
      const nb::tuple address =
          nb::make_tuple(part.direction == Transfer::kSend, part.peer, part.tag);
      handed.append(nb::make_tuple(std::move(owned), address, tensor));
    }
    return handed;
  }

 private:
  struct Part {
    Transfer::Direction direction;
    int peer;
    int64_t tag;
    nb::handle owner;
    std::unique_ptr<MessageHeader> header;
    std::unique_ptr<Transfer> transfer;
  };

  void add(Transfer::Direction direction, nb::handle owner, const Tensor& view, int peer,
           int64_t tag, Caller& caller, std::unique_ptr<MessageHeader> header) {
    auto transfer = std::make_unique<Transfer>(mailbox(), direction, view, peer, tag, caller,
                                               /*reported=*/false);
    parts_.push_back({direction, peer, tag, owner, std::move(header), std::move(transfer)});
  }

  nb::object holder_;
  std::vector<Part> parts_;
};

nb::object mailbox_of(nb::handle group) {
  return holder_of(group, mailbox_attribute, mailbox_type);
}

std::optional<Tensor> view_on_cpu(nb::handle object) {
  Device device;
  const std::optional<Tensor> view = try_view(object, device);
  return view && device == kCpu && view->shape.size() <= MessageHeader::kMostDims ? view
                                                                                  : std::nullopt;
}

bool is_empty(const Tensor& tensor) { return std::ranges::count(tensor.shape, 0) > 0; }

bool read_address(const nb::object& holder, nb::handle peer_object, nb::handle tag_object,
                  int& peer, int& tag) {
  return read(peer_object.ptr(), peer) && read(tag_object.ptr(), tag) && tag >= 0 && peer >= 0 &&
         peer < nb::inst_ptr<Mailbox>(holder)->size();
}

nb::object new_zero() {
  nb::object zero = new_tensor(float_scalar, {});
  const std::optional<Tensor> view = view_on_cpu(zero);
  if (!view) return zero.attr("zero_")();  // A transform has wrapped it.
  std::memset(view->data, 0, sizeof(float));
  return zero;
}

nb::object try_send(nb::handle group, nb::handle x, nb::handle dst, nb::handle tag_object) {
  const nb::object holder = mailbox_of(group);
  const std::optional<Tensor> view = holder ? view_on_cpu(x) : std::nullopt;
  int peer, tag;
  if (!view || !read_address(holder, dst, tag_object, peer, tag)) return nb::none();
  Parts parts(holder);
  MessageHeader header = MessageHeader::of(*view);
  const int64_t contents = contents_tag(header.number = parts.mailbox().new_number());
  bool sent;
  {
    UninterruptedCaller caller;
    parts.send(header, peer, tag, caller);
    if (!is_empty(*view)) parts.post(Transfer::kSend, x, *view, peer, contents, caller);
    sent = parts.is_claimed(caller) && parts.wait(caller);
  }
  return sent ? new_zero() : parts.hand_over();
}

nb::object try_recv(nb::handle group, nb::handle like, nb::handle src, nb::handle tag_object,
                    nb::handle out) {
  const nb::object holder = mailbox_of(group);
  const std::optional<Tensor> expected = holder ? view_on_cpu(like) : std::nullopt;
  int peer, tag;
  if (!expected || !read_address(holder, src, tag_object, peer, tag)) return nb::none();
  const Call same_shape = {.collective = Collective::kBroadcast};
  const nb::object result =
      out.is_none() ? try_allocate([&] { return new_result(same_shape, like, *expected, 1); })
                    : nb::borrow(out);
  if (!result) return nb::none();
  const std::optional<Tensor> view = result.is(like) ? expected : view_on_cpu(result);
  if (!view || !MessageHeader::of(*expected).announces(*view)) return nb::none();
  if (Blocks(*view, 0, 1).may_repeat_elements()) return nb::none();

  Parts parts(holder);
  MessageHeader header;
  bool came, fits = false, received = false;
  {
    UninterruptedCaller caller;
    if (!(came = parts.mailbox().receive_at_once(header.as_tensor(), peer, tag))) {
      Transfer first(parts.mailbox(), Transfer::kReceive, header.as_tensor(), peer, tag, caller,
                     /*reported=*/false);
      if (!first.wait(kLongestWait, caller)) first.cancel();  // It may have come just now.
      came = !first.failed();
    }
    if (came && (fits = header.announces(*view))) {
      if (!is_empty(*view)) {
        parts.post(Transfer::kReceive, result, *view, peer, contents_tag(header.number), caller);
      }
      received = parts.wait(caller);
    }
  }
  if (!came) return nb::none();
  if (fits && !out.is_none()) mark_written(out);
  if (received) return result;
  nb::list so_far;
  so_far.append(fits ? result : nb::bytes(&header, sizeof(header)));
  so_far.append(parts.hand_over());
  return so_far;
}

bool read_sizes(nb::handle sizes, std::span<int64_t> into) {
  if (PyList_CheckExact(sizes.ptr())) {
    if (size_t(PyList_GET_SIZE(sizes.ptr())) != into.size()) return false;
    for (size_t i = 0; i < into.size(); ++i) {
      int size;
      if (!read(PyList_GET_ITEM(sizes.ptr(), i), size)) return false;
      into[i] = size;
    }
    return true;
  }
  const std::optional<Tensor> view = view_on_cpu(sizes);
  if (!view || view->dtype != DType::kInt64) return false;
  if (view->shape.size() != 1 || size_t(view->shape[0]) != into.size()) return false;
  Blocks(*view, 0, 1).read(0, 0, into.size_bytes(), reinterpret_cast<std::byte*>(into.data()));
  return std::ranges::all_of(into,
                             [](int64_t size) { return -kMostRows < size && size < kMostRows; });
}

// Every rank's rows, capacity and sizes, as jtcoll/_ops/transfers/ragged.py gathers them.
class Facts {
 public:
  explicit Facts(int ranks) : ranks_(ranks), values_((ranks + 1) * (ranks + 2)) {}

  std::span<int64_t> own() { return of(ranks_); }
  int64_t size(int source, int target) { return of(source)[2 + target]; }

  void gather(Communicator& group, const Tensor& x) {
    int64_t no_rows[MessageHeader::kMostDims];
    std::ranges::copy(x.shape, no_rows);
    no_rows[0] = 0;
    const Tensor leaf = {nullptr, x.dtype, {no_rows, x.shape.size()}};
    const int64_t one[] = {1, ranks_ + 2}, all[] = {ranks_, ranks_ + 2};
    const Tensor inputs[] = {leaf, {bytes(own()), DType::kInt64, one}};
    const Tensor outputs[] = {leaf, {bytes(of(0)), DType::kInt64, all}};
    PythonCaller caller;
    run(group,
        {.collective = Collective::kAllGather,
         .tag = "the sizes for ragged_all_to_all",
         .inputs = inputs,
         .outputs = outputs},
        caller);
  }

  int64_t arriving(int target) {
    int64_t rows = 0;
    for (int source = 0; source < ranks_; ++source) rows += size(source, target);
    return rows;
  }

  bool are_valid() {
    for (int rank = 0; rank < ranks_; ++rank) {
      const int64_t rows = of(rank)[0], capacity = of(rank)[1];
      const std::span<int64_t> sizes = of(rank).subspan(2);
      if (std::ranges::min(sizes) < 0 || std::reduce(sizes.begin(), sizes.end()) > rows)
        return false;
      if (capacity != kUnknownRows && arriving(rank) > capacity) return false;
    }
    return true;
  }

  nb::list to_python() {
    nb::list all;
    for (int rank = 0; rank < ranks_; ++rank) {
      nb::list row;
      for (const int64_t value : of(rank)) row.append(value);
      all.append(row);
    }
    return all;
  }

 private:
  std::span<int64_t> of(int rank) {
    return std::span(values_).subspan(rank * (ranks_ + 2), ranks_ + 2);
  }
  static std::byte* bytes(std::span<int64_t> row) { return std::as_writable_bytes(row).data(); }

  int ranks_;
  std::vector<int64_t> values_;
};

nb::object try_ragged_all_to_all(nb::handle group, nb::handle x, nb::handle sizes,
                                 nb::handle capacity_object) {
  const nb::object holder = communicator_of(group);
  const std::optional<Tensor> view = holder ? view_on_cpu(x) : std::nullopt;
  if (!view || view->shape.empty() || !Blocks(*view, 0, 1).packed()) return nb::none();
  Communicator& communicator = *nb::inst_ptr<Communicator>(holder);
  const int rank = communicator.rank(), ranks = communicator.size();
  int capacity = kUnknownRows;
  if (!capacity_object.is_none() && !(read(capacity_object.ptr(), capacity) && capacity >= 0)) {
    return nb::none();
  }
  Facts facts(ranks);
  if (!read_sizes(sizes, facts.own().subspan(2))) return nb::none();
  const int64_t one_each[] = {ranks};
  const nb::object received = new_tensor(int_vector, one_each);
  const std::optional<Tensor> counts = view_on_cpu(received);
  if (!counts) return nb::none();  // A transform has wrapped it.
  facts.own()[0] = view->shape[0];
  facts.own()[1] = capacity;
  facts.gather(communicator, *view);
  if (!facts.are_valid()) return facts.to_python();

  int64_t shape[MessageHeader::kMostDims];
  std::ranges::copy(view->shape, shape);
  const int64_t total = facts.arriving(rank);
  shape[0] = capacity == kUnknownRows ? total : capacity;
  const std::span<const int64_t> lengths(shape, view->shape.size());
  const nb::object y = try_allocate([&] { return new_tensor(x, lengths); });
  // The peers go on to send their rows, which would meet this rank's next call.
  if (!y) communicator.fail_for_memory("ragged_all_to_all", "its result");
  const size_t row_bytes = std::reduce(shape + 1, shape + lengths.size(),
                                       size_t{info(view->dtype).bytes}, std::multiplies());
  std::vector<Bytes> blocks(2 * ranks);
  const std::span sources = std::span(blocks).first(ranks), targets = std::span(blocks).last(ranks);
  std::byte *from = view->data, *to = view_on_cpu(y).value().data;
  for (int peer = 0; peer < ranks; ++peer) {
    reinterpret_cast<int64_t*>(counts->data)[peer] = facts.size(peer, rank);
    sources[peer] = {from, facts.size(rank, peer) * row_bytes};
    targets[peer] = {to, facts.size(peer, rank) * row_bytes};
    from += sources[peer].size();
    to += targets[peer].size();
  }
  {
    PythonCaller caller;
    exchange_rows(communicator, sources, targets, caller);
    std::fill_n(to, (shape[0] - total) * row_bytes, std::byte{0});
  }
  return nb::make_tuple(y, received);
}

}  // namespace

void bind_transfer_shortcut(nb::module_& module) {
  mailbox_attribute = PyUnicode_InternFromString("_mailbox");
  mailbox_type = nb::type<Mailbox>();
  module.def(
      "use_examples",
      [](nb::object scalar, nb::object vector) {
        float_scalar = scalar.release();
        int_vector = vector.release();
      },
      "Takes CPU tensors: a 0-d one of float32, and one of int64.");
  const auto any = nb::arg().none();
  module.def("try_send", try_send, any, any, any, any);
  module.def("try_recv", try_recv, any, any, any, any, any);
  module.def("try_ragged_all_to_all", try_ragged_all_to_all, any, any, any, any);
}

}  // namespace jtcoll::python
