// The usual call, from a user's arguments to the result with no Python in between.
//
// It takes a plain CPU tensor, or a list or tuple of them. Whatever is unusual or wrong it declines
// before it communicates, and leaves to Python, which handles it or words the error. A call on a
// GPU that Python has handled once is passed to repeats.cc.
#include "shortcut.h"

#include "observers.h"
#include "protocol/collectives.h"
#include "protocol/error.h"

namespace jtcoll::python {
namespace {

Global world;
PyObject* communicator_attribute;
nb::handle communicator_type;
PyObject* op_names[std::size(kOpNames)];
constexpr std::string_view kInexact = "exact=False";  // INEXACT in jtcoll/_core/call.py.

bool read(PyObject* name, Op& op) {
  if (!PyUnicode_CheckExact(name)) return false;
  PyObject** found = std::ranges::find(op_names, name);
  if (found == std::end(op_names)) {
    found =
        std::ranges::find_if(op_names, [&](auto* n) { return PyUnicode_Compare(name, n) == 0; });
  }
  op = Op(found - op_names);
  return found != std::end(op_names);
}

// A reduction's `exact`, which travels in the tag.
bool read(PyObject* exact, std::string_view& tag) {
  if (exact == Py_False) tag = kInexact;
  return PyBool_Check(exact);
}

using python::read;

bool view_into(std::span<Tensor> views, PyObject* const* objects) {
  for (size_t i = 0; i < views.size(); ++i) {
    Device device;
    const std::optional<Tensor> view = try_view(objects[i], device);
    if (!view || device != kCpu) return false;
    views[i] = *view;
  }
  return true;
}

PyObject* const* items(const nb::object& tuple) { return PySequence_Fast_ITEMS(tuple.ptr()); }

// Runs the call from `x` into `out`, which is as long. `views` holds those of `x`, with room for
// those of `out`. Returns false to decline.
bool attempt(Communicator& communicator, Call& call, PyObject* const* x, PyObject* const* out,
             std::span<Tensor> views) {
  const size_t count = views.size() / 2;
  const bool in_place = count == 1 ? *x == *out : std::equal(x, x + count, out);
  if (!in_place && !view_into(views.last(count), out)) return false;
  call.inputs = views.first(count);
  call.outputs = in_place ? call.inputs : views.last(count);
  PythonCaller caller;
  bool is_valid = false;
  try {
    Plan plan(call, communicator.rank(), communicator.size(), caller);
    is_valid = true;
    run(communicator, plan, caller);
  } catch (const Error&) {
    if (is_valid) throw;
  }
  return is_valid;
}

// Null if the call does not suit the tensor, or there is no memory.
nb::object try_new_result(const Call& call, nb::handle input, const Tensor& view, int size) {
  try {
    return try_allocate([&] { return new_result(call, input, view, size); });
  } catch (const Error&) {
    return {};
  }
}

nb::object on_tensor(Communicator& communicator, Call& call, PyObject* x, nb::handle out) {
  Tensor views[2];
  if (!view_into({views, 1}, &x)) return nb::none();
  nb::object result =
      out.is_none() ? try_new_result(call, x, views[0], communicator.size()) : nb::borrow(out);
  PyObject* const written = result.ptr();
  if (!written || !attempt(communicator, call, &x, &written, views)) return nb::none();
  if (!out.is_none()) mark_written(out);
  return result;
}

nb::object on_sequence(Communicator& communicator, Call& call, nb::handle x, nb::handle out) {
  if (!out.is_none() && !out.type().is(x.type())) return nb::none();
  // The tuples keep the tensors alive, whatever other threads do to the user's lists.
  const nb::tuple inputs(x), given(out.is_none() || out.is(x) ? nb::handle(inputs) : out);
  const size_t count = inputs.size();
  if (given.size() != count) return nb::none();
  std::vector<Tensor> views(2 * count);
  if (!view_into({views.data(), count}, items(inputs))) return nb::none();
  nb::list made;
  for (size_t i = 0; out.is_none() && i < count; ++i) {
    const nb::object result = try_new_result(call, items(inputs)[i], views[i], communicator.size());
    if (!result) return nb::none();
    made.append(result);
  }
  const nb::tuple outputs = out.is_none() ? nb::tuple(made) : given;
  if (!attempt(communicator, call, items(inputs), items(outputs), views)) return nb::none();
  if (out.is_none()) return PyList_CheckExact(x.ptr()) ? nb::object(made) : nb::object(outputs);
  for (const nb::handle each : outputs) mark_written(each);
  return nb::borrow(out);
}

nb::object try_call(nb::handle group, Call& call, nb::handle x, nb::handle out) {
  const nb::object holder = communicator_of(group);
  if (!holder) return nb::none();
  Communicator& communicator = *nb::inst_ptr<Communicator>(holder);
  if (PyList_CheckExact(x.ptr()) || PyTuple_CheckExact(x.ptr())) {
    return on_sequence(communicator, call, x, out);
  }
  return on_tensor(communicator, call, x.ptr(), out);
}

// Takes the group, `x`, `out`, and then an argument for each of the call's `kFields`.
template <Collective kCollective, auto... kFields>
nb::object try_collective(nb::handle group, nb::handle x, nb::handle out,
                          decltype((void)kFields, nb::handle())... arguments) {
  Call call = {.collective = kCollective};
  if (!(read(arguments.ptr(), call.*kFields) && ...)) return nb::none();
  nb::object result = try_call(group, call, x, out);
  if (result.is_none()) return try_repeat(group, call, x, out);
  return result;
}

bool try_barrier(nb::handle group) {
  const nb::object holder = communicator_of(group);
  if (!holder || jax_may_be_tracing()) return false;
  PythonCaller caller;
  agree(*nb::inst_ptr<Communicator>(holder), Call(), caller);
  return true;
}

nb::object try_leaves(nb::handle group, nb::handle call, nb::tuple x, nb::handle out) {
  const OwnedCall owned(call, nb::tuple(), nb::none());
  Call with_tensors = owned.get();
  return try_call(group, with_tensors, x, out);
}

// For the other engines: checks a call whose tensors are on one device, and returns its outputs.
nb::object try_outputs(nb::handle python_call, nb::tuple x, nb::handle out, int rank, int size) {
  if (torch_is_observed()) return nb::none();
  const OwnedCall owned(python_call, nb::tuple(), nb::none());
  Call call = owned.get();
  std::vector<Tensor> inputs, outputs;
  nb::list results;
  Device device = kCpu;
  for (size_t i = 0; i < x.size(); ++i) {
    Device of_input = kCpu, of_output = kCpu;
    const std::optional<Tensor> input = try_view(x[i], of_input);
    if (i == 0) device = of_input;
    if (!input || of_input != device) return nb::none();
    const nb::object result =
        out.is_none() ? try_new_result(call, x[i], *input, size) : nb::object(out[i]);
    const std::optional<Tensor> output = result ? try_view(result, of_output) : std::nullopt;
    if (!output || of_output != device) return nb::none();
    inputs.push_back(*input);
    outputs.push_back(*output);
    results.append(result);
  }
  call.inputs = inputs;
  call.outputs = outputs;
  try {
    PythonCaller caller;
    Plan(call, rank, size, caller);
  } catch (const Error&) {
    return nb::none();
  }
  return results;
}

template <Collective kCollective, auto... kFields>
void bind_collective(nb::module_& module) {
  const auto anything = nb::arg().none();
  module.def(concat("try_", info(kCollective).name).c_str(),
             try_collective<kCollective, kFields...>, anything, anything, anything,
             ((void)kFields, anything)..., "Returns the result, or None to decline.");
}

}  // namespace

bool read(PyObject* object, int& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow;
  const long wide = PyLong_AsLongAndOverflow(object, &overflow);
  value = static_cast<int>(wide);
  return !overflow && wide == value;
}

nb::object holder_of(nb::handle group, PyObject* attribute, nb::handle type) {
  if (group.is_none()) group = world.get();
  if (!group || torch_is_observed()) return {};
  nb::object holder = nb::steal(PyObject_GetAttr(group.ptr(), attribute));
  if (!holder) PyErr_Clear();
  return holder && holder.type().is(type) ? std::move(holder) : nb::object();
}

nb::object communicator_of(nb::handle group) {
  return holder_of(group, communicator_attribute, communicator_type);
}

void bind_shortcut(nb::module_& module) {
  communicator_attribute = PyUnicode_InternFromString("_shortcut");
  communicator_type = nb::type<Communicator>();
  for (size_t i = 0; i < std::size(kOpNames); ++i) {
    op_names[i] = PyUnicode_InternFromString(kOpNames[i]);
  }
  module.def(
      "watch_world", [](nb::handle holder, nb::str name) { world = Global(holder, name); },
      "Names the module's variable that holds the default group. A group has its Communicator, or "
      "None, in `_shortcut`.");
  bind_collective<Collective::kAllReduce, &Call::op, &Call::tag>(module);
  bind_collective<Collective::kReduceScatter, &Call::op, &Call::split_axis, &Call::tag>(module);
  bind_collective<Collective::kAllGather, &Call::concat_axis>(module);
  bind_collective<Collective::kAllToAll, &Call::split_axis, &Call::concat_axis>(module);
  bind_collective<Collective::kBroadcast, &Call::root>(module);
  const auto anything = nb::arg().none();
  module.def("try_barrier", try_barrier, anything, "Returns False to decline.");
  module.def("try_leaves", try_leaves, anything, nb::arg(), nb::arg(), anything,
             nb::sig("def try_leaves(group: object, call: object, x: object, out: object, /)"
                     " -> tuple[typing.Any, ...] | None"),
             "For a pytree that has been taken apart. Returns None to decline.");
  module.def(
      "try_outputs", try_outputs, nb::arg(), nb::arg(), anything, nb::arg(), nb::arg(),
      nb::sig("def try_outputs(call: object, x: object, out: object, rank: int, size: int, /)"
              " -> list[typing.Any] | None"),
      "Checks a call for another engine. Returns its outputs, or None to decline.");
}

}  // namespace jtcoll::python
