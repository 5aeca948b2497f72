// Bindings of point-to-point messages.
#include "mailbox.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "messages/tags.h"

namespace jtcoll::python {

using namespace nb::literals;

void bind_mailbox(nb::module_& module) {
  module.def("describe_tag", describe_tag, "tag"_a);
  nb::class_<Mailbox>(module, "Mailbox", "Messages among a communicator's ranks. Make only one.")
      .def(nb::init<Communicator&>(), "communicator"_a, nb::keep_alive<1, 2>())
      .def(
          "take_ended",
          [](Mailbox& self, double limit) {
            PythonCaller caller;
            return self.take_ended(Seconds(limit), caller);
          },
          "limit"_a, "Moves transfers along until some have ended, and returns their ids.")
      .def("new_number", &Mailbox::new_number)
      .def("awaited_by", &Mailbox::awaited_by, "rank"_a);

  nb::class_<OwnedTransfer>(module, "Transfer", "One send or receive. Peer -1 is any source.")
      .def(
          "__init__",
          [](OwnedTransfer* self, nb::pointer_and_handle<Mailbox> mailbox, bool sends,
             nb::handle tensor, int peer, int64_t tag) {
            const Tensor view = view_all(nb::make_tuple(tensor))[0];
            new (self) OwnedTransfer{nb::borrow(mailbox.h), nb::borrow(tensor), {}, {}};
            try {
              PythonCaller caller;
              self->transfer = std::make_unique<Transfer>(
                  *mailbox.p, sends ? Transfer::kSend : Transfer::kReceive, view, peer, tag,
                  caller);
            } catch (...) {
              self->~OwnedTransfer();
              throw;
            }
          },
          "mailbox"_a, "sends"_a, "tensor"_a, "peer"_a, "tag"_a)
      .def_prop_ro("id", [](OwnedTransfer& self) { return self.transfer->id(); })
      .def("done", [](OwnedTransfer& self) { return self.transfer->done(); })
      .def(
          "wait",
          [](OwnedTransfer& self, double limit) {
            PythonCaller caller;
            return self.transfer->wait(Seconds(limit), caller);
          },
          "limit"_a, "Returns whether it has ended, having waited at most `limit` seconds.")
      .def(
          "outcome", [](OwnedTransfer& self) { return self.transfer->outcome(); },
          "Once done: raises what went wrong, or returns the peer.")
      .def_prop_ro("nbytes", [](OwnedTransfer& self) { return self.transfer->bytes(); })
      .def("unclaimed", [](OwnedTransfer& self) { return self.transfer->unclaimed(); })
      .def(
          "redirect",
          [](OwnedTransfer& self, nb::handle copy) {
            self.transfer->redirect(view_all(nb::make_tuple(copy))[0]);
            self.tensor = nb::borrow(copy);
            return true;
          },
          "copy"_a, "Has a send read from a copy of its tensor. Returns whether it could.")
      .def("cancel", [](OwnedTransfer& self) { self.transfer->cancel(); });
}

}  // namespace jtcoll::python
