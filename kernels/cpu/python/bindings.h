// What the files of the Python module share.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

#include "protocol/call.h"
#include "protocol/wait.h"

namespace jtcoll::python {

namespace nb = nanobind;

// Each adds its part to the module.
void bind_tensors(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_observers(nb::module_& module);
void bind_trees(nb::module_& module);
void bind_shortcut(nb::module_& module);
void bind_repeats(nb::module_& module);
void bind_ffi(nb::module_& module);
void bind_programs(nb::module_& module);
void bind_sigint(nb::module_& module);
void bind_mailbox(nb::module_& module);
void bind_transfer_shortcut(nb::module_& module);
void bind_job(nb::module_& module);
void bind_pieces(nb::module_& module);

// Issues a RuntimeWarning. The thread must hold the GIL.
void warn_in_python(const std::string& text);

// Holds the GIL until the call turns out to be slow, since a busy thread can keep it for 5 ms.
class PythonCaller final : public Caller {
 public:
  PythonCaller() = default;
  PythonCaller(const PythonCaller&) = delete;
  ~PythonCaller() { take_gil(); }

  void let_others_run() override {
    if (!released_) released_ = PyEval_SaveThread();
  }
  void poll() override;
  void warn(const std::string& text) override;

 private:
  void take_gil();

  PyThreadState* released_ = nullptr;
};

// Whether this thread is in torch.jit.trace or a dispatch mode.
bool is_traced_here();

// Whether this thread is in vmap, grad or another transform of torch.func.
bool is_in_transform();

// Whether it is a Tensor or a Parameter, and of no subclass.
bool is_plain_tensor(nb::handle object);

// The index of a CUDA device, or this.
using Device = int;
inline constexpr Device kCpu = -1;

// A view of a plain Torch tensor, valid while the tensor lives and keeps its shape. Empty for
// anything else: a subclass, a lazy sign or conjugate, a tensor that wants a gradient (unless it
// may), one with no storage or an unknown dtype, or one on another kind of device.
std::optional<Tensor> try_view(nb::handle object, Device& device, bool may_require_grad = false);

// Views of a sequence of tensors. Throws kBadType where try_view is empty, or, unless
// `any_device`, for one that is not on the CPU.
std::vector<Tensor> view_all(nb::handle sequence, bool any_device = false);

// Tells autograd that a tensor was written. It must have had a view.
void mark_written(nb::handle tensor);

// A new row-major tensor with the dtype and device of `example`.
nb::object new_tensor(nb::handle example, std::span<const int64_t> shape);

// A new row-major tensor for the result of `input`, of which `view` is the view.
nb::object new_result(const Call& call, nb::handle input, const Tensor& view, int size);

// A Call made from Python's, with what it points to. `outputs` may be None.
class OwnedCall {
 public:
  OwnedCall(nb::handle call, nb::handle inputs, nb::handle outputs, bool any_device = false);
  OwnedCall(const OwnedCall&) = delete;

  const Call& get() const { return call_; }

 private:
  std::vector<int> sources_;
  std::string tag_;
  std::vector<Tensor> inputs_, outputs_;
  Call call_;
};

}  // namespace jtcoll::python
