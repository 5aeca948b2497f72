// Reading Torch tensors through DLPack's C exchange API, with no link to libtorch.
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#include <ATen/dlpack.h>
#endif
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>

#include "bindings.h"
#include "layout/blocks.h"
#include "layout/pages.h"
#include "layout/plan.h"
#include "protocol/error.h"
#include "simd/vector_path.h"

namespace jtcoll::python {
namespace {

using namespace nb::literals;

// Set once by use_torch, and never released.
struct {
  nb::handle tensor_type, parameter_type, increment_version, empty_like;
  nb::handle is_traced_here, is_in_transform;
  nb::handle int8, uint8;
  nb::handle dtype, requires_grad, is_neg, is_conj,
      new_empty;  // Descriptors, to spare the look-up.
  DLPackDLTensorFromPyObjectNoSync read;
} torch;

void use_torch(nb::object tensor_type, nb::object parameter_type, nb::object increment_version,
               nb::object is_traced_here, nb::object is_in_transform) {
  const auto capsule = nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__"));
  const auto* header = static_cast<DLPackExchangeAPIHeader*>(capsule.data("dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (header) {
    torch.read =
        reinterpret_cast<const DLPackExchangeAPI*>(header)->dltensor_from_py_object_no_sync;
  }
  if (!torch.read) {
    throw nb::import_error(
        "This Torch lacks version 1 of DLPack's C exchange API. Upgrade jtcoll.");
  }
  const auto keep = [&](const char* name) { return nb::getattr(tensor_type, name).release(); };
  torch.requires_grad = keep("requires_grad");
  torch.is_neg = keep("is_neg");
  torch.is_conj = keep("is_conj");
  torch.new_empty = keep("new_empty");
  torch.dtype = keep("dtype");
  const nb::module_ module = nb::module_::import_("torch");
  torch.empty_like = nb::getattr(module, "empty_like").release();
  torch.int8 = nb::getattr(module, "int8").release();
  torch.uint8 = nb::getattr(module, "uint8").release();
  torch.is_traced_here = is_traced_here.release();
  torch.is_in_transform = is_in_transform.release();
  torch.tensor_type = tensor_type.release();
  torch.parameter_type = parameter_type.release();
  torch.increment_version = increment_version.release();
}

// Quicker ways to the same answers, where jtcoll/_compat/torch_symbols.py finds them. Each takes
// an at::Tensor by reference, or else the TensorImpl that it points to. Any may throw.
struct Symbols {
  using Handle = const void* const*;
  void (*to_dlpack)(Handle, DLTensor*, bool read_only);  // An older one ignores that register.
  bool (*requires_grad)(const void* implementation);
  bool (*is_neg)(Handle);
  bool (*is_conj)(Handle);
  bool (*is_inference)(Handle);
  void (*bump_version)(Handle);
  const std::shared_ptr<void>& (*jit_trace)();  // Empty outside torch.jit.trace.
  int64_t (*count_dispatch_modes)();

  struct Lengths {
    const int64_t* data;
    size_t size;
  };
  struct Owned {
    ~Owned() {}  // As at::TensorBase has a destructor, it is returned through memory.
    void* implementation;
  };
  int8_t (*to_scalar_type)(const DLDataType&);
  Owned (*empty_cpu)(Lengths, int8_t scalar_type, bool pinned, std::optional<int8_t> format);
  PyObject* (*wrap)(Owned&&);  // Takes the tensor over.

  static Handle handle(nb::handle tensor) { return reinterpret_cast<Handle>(tensor.ptr() + 1); }
};
std::optional<Symbols> symbols;

void use_symbols(std::optional<std::array<uintptr_t, 11>> addresses) {
  symbols = addresses ? std::optional(std::bit_cast<Symbols>(*addresses)) : std::nullopt;
}

std::optional<DType> to_dtype(DLDataType type) {
  const auto by_width = [&](DType narrowest, int narrowest_bits, int widths) {
    for (int i = 0; i < widths; ++i) {
      if (type.bits == narrowest_bits << i) return std::optional(DType(int(narrowest) + i));
    }
    return std::optional<DType>();
  };
  if (type.lanes != 1) return {};
  // clang-format off
  switch (type.code) {
    case kDLBool: return DType::kBool;
    case kDLInt: return by_width(DType::kInt8, 8, 4);
    case kDLUInt: return by_width(DType::kUInt8, 8, 4);
    case kDLFloat: return type.bits == 16 ? DType::kFloat16 : by_width(DType::kFloat32, 32, 2);
    case kDLBfloat: return DType::kBFloat16;
    case kDLComplex: return by_width(DType::kComplex32, 32, 3);
    case kDLFloat8_e4m3fn: return DType::kFloat8E4M3FN;
    case kDLFloat8_e4m3fnuz: return DType::kFloat8E4M3FNUZ;
    case kDLFloat8_e5m2: return DType::kFloat8E5M2;
    case kDLFloat8_e5m2fnuz: return DType::kFloat8E5M2FNUZ;
    case kDLFloat8_e8m0fnu: return DType::kFloat8E8M0FNU;
    default: return {};
  }
  // clang-format on
}

bool is_false(PyObject* result) {
  if (!result) PyErr_Clear();
  return nb::steal(result).is(Py_False);
}

// A new reference, or null.
PyObject* get(nb::handle descriptor, nb::handle tensor) {
  return Py_TYPE(descriptor.ptr())
      ->tp_descr_get(descriptor.ptr(), tensor.ptr(), tensor.type().ptr());
}

// Torch exports its integers of 1 to 7 bits as those of 8.
bool is_narrower_than_it_says(nb::handle tensor, DType dtype) {
  if (dtype != DType::kInt8 && dtype != DType::kUInt8) return false;
  const nb::object own = nb::steal(get(torch.dtype, tensor));
  if (!own) throw nb::python_error();
  return !own.is(torch.int8) && !own.is(torch.uint8);
}

bool lacks(nb::handle method, nb::handle tensor) {
  return is_false(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
}

// These two return false unless `raw` now tells the whole truth. DLPack knows nothing of
// gradients, or of a lazy sign or conjugate.
bool read_through_symbols(nb::handle object, DLTensor& raw, bool may_require_grad) {
  const Symbols::Handle tensor = Symbols::handle(object);
  try {
    symbols->to_dlpack(tensor, &raw, false);
    return (may_require_grad || !symbols->requires_grad(*tensor)) && !symbols->is_neg(tensor) &&
           !symbols->is_conj(tensor);
  } catch (const std::exception&) {
    return false;
  }
}

bool read_through_python(nb::handle object, DLTensor& raw, bool may_require_grad) {
  if (torch.read(object.ptr(), &raw) != 0) {
    PyErr_Clear();
    return false;
  }
  return (may_require_grad || is_false(get(torch.requires_grad, object))) &&
         lacks(torch.is_neg, object) &&
         (raw.dtype.code != kDLComplex || lacks(torch.is_conj, object));
}

// Torch lets a storage be freed or shrunk under its tensors, as FSDP does. Asking costs more than
// a small collective, so only a large tensor is asked, or one whose address could be an offset from
// null.
bool has_its_storage(nb::handle object, const Tensor& view) {
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 40;
  constexpr int64_t kLargeBytes = 1 << 20;
  int64_t elements = 1;
  for (size_t i = 0; i < view.shape.size(); ++i) {
    if (view.shape[i] == 0) return true;
    elements =
        view.strides ? elements + (view.shape[i] - 1) * view.strides[i] : elements * view.shape[i];
  }
  const int64_t width = info(view.dtype).bytes;
  if (reinterpret_cast<uintptr_t>(view.data) >= kBeyondAnyOffset &&
      elements * width < kLargeBytes) {
    return true;
  }
  return view.data && (nb::cast<int64_t>(object.attr("storage_offset")()) + elements) * width <=
                          nb::cast<int64_t>(object.attr("untyped_storage")().attr("nbytes")());
}

// Null if it is for Python to make the tensor, or to word why it cannot be made.
nb::object new_through_symbols(nb::handle example, std::span<const int64_t> shape) {
  if (!symbols || !is_plain_tensor(example)) return {};
  try {
    DLTensor raw;
    symbols->to_dlpack(Symbols::handle(example), &raw, false);
    if (raw.device.device_type != kDLCPU) return {};
    const int8_t type = symbols->to_scalar_type(raw.dtype);
    nb::object made =
        nb::steal(symbols->wrap(symbols->empty_cpu({shape.data(), shape.size()}, type, false, {})));
    // Smaller tensors mostly reuse pages that the allocator has kept.
    constexpr size_t kAlwaysFreshFromBytes = 32 << 20;
    const size_t bytes =
        std::reduce(shape.begin(), shape.end(), size_t{raw.dtype.bits} / 8, std::multiplies());
    if (bytes >= kAlwaysFreshFromBytes) {
      symbols->to_dlpack(Symbols::handle(made), &raw, false);
      const nb::gil_scoped_release released;
      take_pages(static_cast<std::byte*>(raw.data), bytes);
    }
    return made;
  } catch (const std::exception&) {
    return {};
  }
}

ReduceFn find_reduce(DType dtype, int op) {
  if (op < 0 || op >= std::ssize(kOpNames)) throw Error(ErrorKind::kBadValue, "Unknown op.");
  return vector_path().find(dtype, Op(op));
}

void reduce_tensors(nb::handle out, nb::handle sources, int op) {
  const Tensor result = view_all(nb::make_tuple(out))[0];
  const Blocks to(result, 0, 1);
  const ReduceFn reduce = find_reduce(result.dtype, op);
  std::vector<const std::byte*> terms;
  bool valid = reduce && to.packed();
  for (const Tensor& source : view_all(sources)) {
    const Blocks from(source, 0, 1);
    valid &=
        source.dtype == result.dtype && from.packed() && from.block_bytes() == to.block_bytes();
    terms.push_back(source.data);
  }
  if (to.block_bytes() == 0) return;
  if (!valid || terms.empty()) {
    throw Error(ErrorKind::kBadValue,
                "reduce takes contiguous tensors of one size, and of one dtype that suits the op.");
  }
  PythonCaller caller;
  caller.let_others_run();
  const KeepSubnormals keep_subnormals;
  reduce(result.data, nullptr, terms.data(), static_cast<int>(terms.size()), to.block_bytes());
}

// Holds an object's contiguous, writable bytes.
class Buffer {
 public:
  explicit Buffer(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_WRITABLE) != 0) throw nb::python_error();
  }
  ~Buffer() { PyBuffer_Release(&view_); }
  Buffer(const Buffer&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  size_t size() const { return static_cast<size_t>(view_.len); }

 private:
  Py_buffer view_;
};

void reduce_bytes(nb::handle target, nb::handle sources, nb::handle like, int op) {
  const Buffer out(target);
  const DType dtype = view_all(nb::make_tuple(like))[0].dtype;
  const ReduceFn reduce = find_reduce(dtype, op);
  std::deque<Buffer> held;
  std::vector<const std::byte*> terms;
  bool valid = reduce && out.size() % info(dtype).bytes == 0;
  for (nb::handle source : sources) {
    valid &= held.emplace_back(source).size() == out.size();
    terms.push_back(held.back().data());
  }
  if (!valid || terms.empty()) {
    throw Error(ErrorKind::kBadValue,
                "reduce_bytes takes buffers of one size, and a dtype that suits it and the op.");
  }
  if (out.size() == 0) return;
  PythonCaller caller;
  caller.let_others_run();
  const KeepSubnormals keep_subnormals;
  reduce(out.data(), nullptr, terms.data(), static_cast<int>(terms.size()), out.size());
}

}  // namespace

bool is_traced_here() {
  if (!symbols) return torch.is_traced_here().is(Py_True);
  return symbols->jit_trace() != nullptr || symbols->count_dispatch_modes() > 0;
}

bool is_in_transform() { return torch.is_in_transform().is(Py_True); }

bool is_plain_tensor(nb::handle object) {
  return object.type().is(torch.tensor_type) || object.type().is(torch.parameter_type);
}

std::optional<Tensor> try_view(nb::handle object, Device& device, bool may_require_grad) {
  if (!is_plain_tensor(object)) return {};
  DLTensor raw;
  if (!(symbols ? read_through_symbols : read_through_python)(object, raw, may_require_grad))
    return {};
  const std::optional<DType> dtype = to_dtype(raw.dtype);
  const std::span<const int64_t> shape(raw.shape, raw.ndim);
  const DLDeviceType kind = raw.device.device_type;
  // To Torch, ROCm's devices are CUDA's.
  if (!dtype || (kind != kDLCPU && kind != kDLCUDA && kind != kDLROCM)) return {};
  if (is_narrower_than_it_says(object, *dtype)) return {};
  device = kind == kDLCPU ? kCpu : raw.device.device_id;
  std::byte* const data = static_cast<std::byte*>(raw.data);
  const Tensor view = {data ? data + raw.byte_offset : data, *dtype, shape, raw.strides};
  if (!has_its_storage(object, view)) return {};
  return view;
}

std::vector<Tensor> view_all(nb::handle sequence, bool any_device) {
  std::vector<Tensor> views;
  for (const nb::handle object : sequence) {
    Device device;
    const std::optional<Tensor> view = try_view(object, device);
    if (!view || (device != kCpu && !any_device)) {
      throw Error(
          ErrorKind::kBadType,
          concat("Tensor ", views.size(), " (a ", nb::inst_name(object).c_str(),
                 ") has no plain memory to read. Its storage may have been freed or shrunk, or a "
                 "transform may have wrapped it."));
    }
    views.push_back(*view);
  }
  return views;
}

void mark_written(nb::handle tensor) {
  if (!symbols) return void(torch.increment_version(nb::make_tuple(tensor)));
  const Symbols::Handle handle = Symbols::handle(tensor);
  if (!symbols->is_inference(handle)) symbols->bump_version(handle);
}

nb::object new_tensor(nb::handle example, std::span<const int64_t> shape) {
  if (nb::object made = new_through_symbols(example, shape)) return made;
  const nb::object lengths = nb::steal(PyTuple_New(shape.size()));
  if (!lengths) throw nb::python_error();
  for (size_t i = 0; i < shape.size(); ++i) {
    PyTuple_SetItem(lengths.ptr(), i, nb::int_(shape[i]).release().ptr());
  }
  return torch.new_empty(example, lengths);
}

nb::object new_result(const Call& call, nb::handle input, const Tensor& view, int size) {
  const ResultShape shape(call, view, size);
  if (shape == view.shape && Blocks(view, 0, 1).packed()) {
    const nb::object made = new_through_symbols(input, view.shape);
    return made ? made : torch.empty_like(input);
  }
  std::vector<int64_t> lengths(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) lengths[i] = shape[i];
  return new_tensor(input, lengths);
}

OwnedCall::OwnedCall(nb::handle call, nb::handle inputs, nb::handle outputs, bool any_device)
    : sources_(nb::cast<std::vector<int>>(call[5])),
      tag_(nb::cast<std::string>(call[6])),
      inputs_(view_all(inputs, any_device)),
      outputs_(outputs.is_none() ? std::vector<Tensor>() : view_all(outputs, any_device)) {
  const auto field = [&](int index) { return nb::cast<int>(call[index]); };
  const unsigned collective = field(0), op = field(1);
  if (collective >= std::size(kCollectives) || op >= std::size(kOpNames)) {
    throw Error(ErrorKind::kBadValue, "Unknown collective or op.");
  }
  call_ = {Collective(collective),
           Op(op),
           field(2),
           field(3),
           field(4),
           sources_,
           tag_,
           inputs_,
           outputs_};
}

void bind_tensors(nb::module_& module) {
  module.def("use_torch", use_torch, "tensor_type"_a, "parameter_type"_a, "increment_version"_a,
             "is_traced_here"_a, "is_in_transform"_a,
             "Must be called before any function that takes tensors.");
  module.def("use_symbols", use_symbols, "addresses"_a.none());
  module.def("uses_symbols", [] { return symbols.has_value(); });
  module.def("vector_path", [] { return vector_path().name; });
  module.def(
      "reductions",
      [] {
        nb::dict ops_by_dtype;
        for (size_t dtype = 0; dtype < std::size(kDTypes); ++dtype) {
          std::vector<int> ops;
          for (int op = 0; op < std::ssize(kOpNames); ++op) {
            if (find_reduce(DType(dtype), op)) ops.push_back(op);
          }
          ops_by_dtype[kDTypes[dtype].name] = ops;
        }
        return ops_by_dtype;
      },
      nb::sig("def reductions() -> dict[str, list[int]]"), "The ops of each dtype that is known.");
  module.def("reduce", reduce_tensors, "out"_a, "sources"_a, "op"_a,
             "Reduces local tensors in order, to the same bits as a collective. `out` may be one "
             "of them.");
  module.def("reduce_bytes", reduce_bytes, "out"_a, "sources"_a, "like"_a, "op"_a,
             "As `reduce`, for writable buffers whose elements have the dtype of tensor `like`.");
  module.def(
      "check",
      [](nb::handle call, nb::handle inputs, nb::handle outputs, int rank, int size) {
        const OwnedCall owned(call, inputs, outputs, true);
        PythonCaller caller;
        Plan(owned.get(), rank, size, caller);
      },
      "call"_a, "inputs"_a, "outputs"_a, "rank"_a, "size"_a,
      "Refuses what Communicator.run would, such as outputs that overlap, on any device.");
  module.def(
      "signature",
      [](nb::handle call, nb::handle inputs) {
        return signature(OwnedCall(call, inputs, nb::none(), true).get());
      },
      "call"_a, "inputs"_a, "A 64-bit hash of all that the ranks must agree on.");
  module.def(
      "describe",
      [](nb::handle call, nb::handle inputs) {
        return describe(OwnedCall(call, inputs, nb::none(), true).get());
      },
      "call"_a, "inputs"_a, "The signature as text. Its first line is a summary.");
  module.def("explain_mismatch", explain_mismatch, "descriptions"_a, "names"_a);
}

}  // namespace jtcoll::python
