// Recognises a call that has been made before, so that Python need not work out again how to queue
// it on a GPU. A key holds all that the answer depends on. Whatever is unusual has no key.
#include "layout/blocks.h"
#include "layout/plan.h"
#include "shortcut.h"

namespace jtcoll::python {
namespace {

PyObject* repeats_attribute;

class Key {
 public:
  Key() { words_.reserve(32); }

  void add(std::initializer_list<int64_t> values) { words_.insert(words_.end(), values); }

  void add_list(const auto& values) {
    words_.push_back(std::ssize(values));
    words_.insert(words_.end(), values.begin(), values.end());
  }

  void add_tensor(const Tensor& tensor, Device device) {
    add({static_cast<int64_t>(tensor.dtype), device});
    add_list(tensor.shape);
  }

  nb::bytes bytes() const { return nb::bytes(words_.data(), words_.size() * sizeof(int64_t)); }

 private:
  std::vector<int64_t> words_;
};

// A plain tensor that is contiguous and has elements.
struct Dense {
  Tensor view;
  Device device;
  size_t bytes;
};

std::optional<Dense> try_dense(nb::handle object, bool may_require_grad = false) {
  Device device;
  const std::optional<Tensor> view = try_view(object, device, may_require_grad);
  if (!view) return {};
  const Blocks whole(*view, 0, 1);
  if (!whole.packed() || whole.block_bytes() == 0) return {};
  return Dense{*view, device, whole.block_bytes()};
}

nb::bytes key_of(const Call& call, const Dense& x, bool in_place) {
  Key key;
  key.add({static_cast<int64_t>(call.collective), static_cast<int64_t>(call.op), call.root,
           call.split_axis, call.concat_axis, in_place});
  key.add_list(call.sources);
  key.add_list(call.tag);
  key.add_tensor(x.view, x.device);
  return key.bytes();
}

// Whether `out` can hold the result, and is either apart from `x` or exactly its memory.
bool suits(const Call& call, const Dense& x, const Dense& out, int size) {
  const std::byte *from = x.view.data, *to = out.view.data;
  const bool apart = to >= from + x.bytes || from >= to + out.bytes;
  return (apart || (from == to && x.bytes == out.bytes)) && out.device == x.device &&
         out.view.dtype == x.view.dtype && ResultShape(call, x.view, size) == out.view.shape;
}

nb::object repeat_key(nb::handle python_call, nb::handle x, nb::handle out, int size) {
  const OwnedCall call(python_call, nb::tuple(), nb::none());
  const std::optional<Dense> input = try_dense(x), output = try_dense(out);
  if (!input || !output || !suits(call.get(), *input, *output, size)) return nb::none();
  return key_of(call.get(), *input, input->view.data == output->view.data);
}

// CPU allocations are less aligned than a GPU's, so there the offset into one stands in.
size_t start_of(nb::handle object, const Dense& tensor) {
  if (tensor.device != kCpu) return reinterpret_cast<uintptr_t>(tensor.view.data);
  static PyObject* const name = PyUnicode_InternFromString("storage_offset");
  return nb::cast<size_t>(object.attr(name)()) * info(tensor.view.dtype).bytes;
}

nb::object arguments_key(nb::tuple arguments, size_t alignment, bool may_require_grad) {
  enum Kind { kBool, kInt, kText, kTensor };
  Key key;
  for (const nb::handle each : arguments) {
    if (int number; read(each.ptr(), number)) {
      key.add({kInt, number});
    } else if (PyBool_Check(each.ptr())) {
      key.add({kBool, each.is(Py_True)});
    } else if (PyUnicode_CheckExact(each.ptr())) {
      Py_ssize_t length;
      const char* text = PyUnicode_AsUTF8AndSize(each.ptr(), &length);
      if (!text) return PyErr_Clear(), nb::none();
      key.add({kText});
      key.add_list(std::string_view(text, length));
    } else {
      const std::optional<Dense> tensor = try_dense(each, may_require_grad);
      if (!tensor || start_of(each, *tensor) % alignment) return nb::none();
      key.add({kTensor});
      key.add_tensor(tensor->view, tensor->device);
    }
  }
  return key.bytes();
}

}  // namespace

nb::object try_repeat(nb::handle group, const Call& call, nb::handle x, nb::handle out) {
  const nb::object repeats = holder_of(group, repeats_attribute, &PyDict_Type);
  if (!repeats || PyDict_Size(repeats.ptr()) == 0) return nb::none();
  const std::optional<Dense> input = try_dense(x);
  const std::optional<Dense> output = out.is(x) ? input : try_dense(out);
  if (!input || !(output || out.is_none())) return nb::none();
  const nb::bytes key = key_of(call, *input, output && output->view.data == input->view.data);
  const nb::object found = nb::borrow(PyDict_GetItem(repeats.ptr(), key.ptr()));
  if (!found || is_in_transform()) return nb::none();
  const int size = nb::cast<int>(found[0]);
  if (output && !suits(call, *input, *output, size)) return nb::none();
  const nb::object result =
      output ? nb::borrow(out)
             : try_allocate([&] { return new_result(call, x, input->view, size); });
  if (!result) return nb::none();
  found[1](x, result);
  if (output) mark_written(out);
  return result;
}

void bind_repeats(nb::module_& module) {
  repeats_attribute = PyUnicode_InternFromString("_repeats");
  const auto anything = nb::arg().none();
  module.def(
      "repeat_key", repeat_key,
      nb::sig("def repeat_key(call: object, x: object, out: object, size: int, /)"
              " -> bytes | None"),
      "A valid call's key in a group's `_repeats`, which is None or a dict. A value there is "
      "the group's size, and a function of `x` and `out` that runs the call.");
  module.def(
      "try_repeat",
      [](nb::handle group, nb::handle call, nb::handle x, nb::handle out) {
        return try_repeat(group, OwnedCall(call, nb::tuple(), nb::none()).get(), x, out);
      },
      nb::arg(), nb::arg(), anything, anything, "Returns the result, or None to decline.");
  module.def("arguments_key", arguments_key,
             nb::sig("def arguments_key(arguments: object, alignment: int, may_require_grad: bool, "
                     "/) -> bytes | None"),
             "For a tuple of a kernel's arguments: the values of the constants, and the dtypes, "
             "shapes and devices of the tensors.");
}

}  // namespace jtcoll::python
