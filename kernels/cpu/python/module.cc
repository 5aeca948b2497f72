// The module jtcoll_kernels._cpu, and its dealings with the interpreter.
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings.h"
#include "protocol/error.h"

namespace jtcoll::python {
namespace {

PyObject* make_error = nullptr;

void raise_in_python(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (!make_error) throw;
    try {
      const nb::object raised = nb::handle(make_error)(error.kind, error.what(), error.ranks);
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    } catch (nb::python_error& interruption) {
      interruption.restore();  // Ctrl-C can land in the factory.
    }
  }
}

}  // namespace

void PythonCaller::take_gil() {
  if (!released_) return;
  try {
    PyEval_RestoreThread(std::exchange(released_, nullptr));
  } catch (...) {
    // At exit Python unwinds a daemon thread from here, which would abort in a destructor.
    for (;;) pause();
  }
}

void warn_in_python(const std::string& text) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw nb::python_error();
}

void PythonCaller::warn(const std::string& text) {
  take_gil();
  warn_in_python(text);
  let_others_run();
}

void PythonCaller::poll() {
  take_gil();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  let_others_run();
}

}  // namespace jtcoll::python

NB_MODULE(_cpu, module) {
  using namespace jtcoll;
  using namespace jtcoll::python;

  // Groups and symmetric tensors in globals rightly last until the process ends.
  nb::set_leak_warnings(false);
  nb::enum_<ErrorKind>(module, "ErrorKind")
      .value("REFUSED", ErrorKind::kRefused)
      .value("PEER_LOST", ErrorKind::kPeerLost)
      .value("TIMEOUT", ErrorKind::kTimeout)
      .value("MISMATCH", ErrorKind::kMismatch)
      .value("BAD_VALUE", ErrorKind::kBadValue)
      .value("BAD_TYPE", ErrorKind::kBadType);
  nb::register_exception_translator(raise_in_python);
  module.def(
      "set_error_factory", [](nb::object factory) { make_error = factory.release().ptr(); },
      "factory(kind, message, ranks) returns the exception to raise.");

  bind_tensors(module);
  bind_memory(module);
  bind_communicator(module);
  bind_observers(module);
  bind_trees(module);
  bind_shortcut(module);
  bind_repeats(module);
  bind_ffi(module);
  bind_programs(module);
  bind_sigint(module);
  bind_mailbox(module);
  bind_transfer_shortcut(module);
  bind_job(module);
  bind_pieces(module);
}
