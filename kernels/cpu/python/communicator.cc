// Bindings of the communicator.
#include "protocol/communicator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "protocol/collectives.h"
#include "protocol/ragged.h"

namespace jtcoll::python {
namespace {

using namespace nb::literals;

int checked(const Communicator& communicator, int rank) {
  if (rank < 0 || rank >= communicator.size()) throw nb::index_error();
  return rank;
}

std::vector<Bytes> one_for_each_rank(const Communicator& communicator, nb::handle tensors) {
  std::vector<Bytes> blocks;
  for (const Tensor& tensor : view_all(tensors)) {
    const Blocks whole(tensor, 0, 1);
    if (whole.block_bytes() > 0 && !whole.packed()) throw nb::value_error("A block has gaps.");
    blocks.emplace_back(tensor.data, whole.block_bytes());
  }
  if (std::ssize(blocks) != communicator.size()) throw nb::value_error("Each rank needs a block.");
  return blocks;
}

}  // namespace

void bind_communicator(nb::module_& module) {
  module.attr("BUSY_MESSAGE") = kBusyMessage;
  module.attr("OUT_OF_STEP_MESSAGE") = kOutOfStepMessage;
  module.attr("OF_CALL") = std::string(kOfCall);
  module.attr("CALL_NUMBERS") = kCallNumbers;
  module.attr("UNPAIRED_MESSAGE") = kUnpairedMessage;
  module.attr("WARN_UNPAIRED_AFTER") = kWarnUnpairedAfter.count();
  module.attr("CHANNEL_NAMES") = nb::make_tuple(kChannelNames[0], kChannelNames[1]);
  nb::class_<Communicator>(module, "Communicator", nb::is_weak_referenceable(),
                           "The ranks of one host. Errors call rank i `names[i]`.")
      .def(
          "__init__",
          [](Communicator* self, int fd, int rank, std::vector<int> names, double timeout,
             bool crowded, unsigned channel) {
            if (channel >= kChannels) throw nb::index_error();
            new (self)
                Communicator(fd, {rank, std::move(names), Seconds(timeout), crowded, int(channel)});
          },
          "fd"_a, "rank"_a, "names"_a, "timeout"_a, "crowded"_a, "channel"_a, "Takes over `fd`.")
      .def_static("file_bytes", &Communicator::file_bytes, "size"_a)
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("crowded", &Communicator::crowded)
      .def_prop_rw(
          "timeout", [](Communicator& self) { return self.timeout().count(); },
          [](Communicator& self, double seconds) { self.set_timeout(Seconds(seconds)); })
      .def(
          "run",
          [](Communicator& self, nb::handle call, nb::handle inputs, nb::handle outputs,
             std::optional<double> timeout) {
            const OwnedCall owned(call, inputs, outputs);
            PythonCaller caller;
            if (timeout) caller.timeout = Seconds(*timeout);
            run(self, owned.get(), caller);
            return caller.algorithm;
          },
          "call"_a, "inputs"_a, "outputs"_a, "timeout"_a.none(), "Returns the algorithm's name.")
      .def(
          "exchange_rows",
          [](Communicator& self, nb::handle sources, nb::handle targets) {
            const std::vector<Bytes> sent = one_for_each_rank(self, sources);
            const std::vector<Bytes> received = one_for_each_rank(self, targets);
            PythonCaller caller;
            exchange_rows(self, sent, received, caller);
          },
          "sources"_a, "targets"_a, "Takes contiguous tensors, whose sizes the ranks agree on.")
      .def(
          "agree",
          [](Communicator& self, nb::handle call, nb::handle inputs, double timeout) {
            const OwnedCall owned(call, inputs, nb::none(), /*any_device=*/true);
            PythonCaller caller;
            caller.timeout = Seconds(timeout);
            agree(self, owned.get(), caller);
          },
          "call"_a, "inputs"_a, "timeout"_a, "Only checks that every rank makes this call.")
      .def(
          "fault",
          [](Communicator& self)
              -> std::optional<std::tuple<ErrorKind, std::string, std::vector<int>>> {
            if (!self.roster().faulted()) return {};
            const Error fault = self.roster().reported_fault();
            return std::tuple(fault.kind, fault.what(), fault.ranks);
          },
          "The arguments of the first call of `fail`, on any rank and channel, or None.")
      .def("set_waiting", &Communicator::set_waiting, "waiting"_a)
      .def(
          "is_waiting",
          [](Communicator& self, int rank) { return self.is_waiting(checked(self, rank)); },
          "rank"_a)
      .def(
          "has_died",
          [](Communicator& self, int rank) { return self.roster().has_died(checked(self, rank)); },
          "rank"_a)
      .def(
          "calls_made",
          [](Communicator& self, int rank) { return self.calls_made(checked(self, rank)); },
          "rank"_a)
      .def(
          "last_call",
          [](Communicator& self, int rank) { return self.last_call(checked(self, rank)); },
          "rank"_a)
      .def(
          "fail",
          [](Communicator& self, ErrorKind kind, const std::string& message,
             std::vector<int> ranks) {
            if (kind == ErrorKind::kPeerLost && ranks.empty()) throw nb::value_error("Which rank?");
            self.fail(Error(kind, message, std::move(ranks)));
          },
          "kind"_a, "message"_a, "ranks"_a, "Gives every rank this fault, unless there is one.")
      .def("abort", &Communicator::abort)
      .def("close", &Communicator::close)
      .def("check_usable", &Communicator::check_usable)
      .def("check_peers", &Communicator::check_peers)
      .def(
          "has_left",
          [](Communicator& self, int rank) { return self.roster().has_left(checked(self, rank)); },
          "rank"_a)
      .def(
          "recent_calls",
          [](Communicator& self, int rank) { return self.recent_calls(checked(self, rank)); },
          "rank"_a);
}

}  // namespace jtcoll::python
