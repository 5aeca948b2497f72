// The usual call, from a user's arguments to the result with no Python in between.
//
// It takes a plain CPU tensor, or a list or tuple of them. Whatever is unusual or wrong it declines
// before it communicates, and leaves to Python, which handles it or words the error.
#include "bindings.h"
#include "collectives.h"

namespace jtcoll::python {
namespace {

PyObject* communicator_attribute;
nb::handle communicator_type;
PyObject* op_names[std::size(kOpNames)];

bool read_op(PyObject* name, Op& op) {
  if (!PyUnicode_CheckExact(name)) return false;
  PyObject** found = std::ranges::find(op_names, name);
  if (found == std::end(op_names)) {
    found =
        std::ranges::find_if(op_names, [&](auto* n) { return PyUnicode_Compare(name, n) == 0; });
  }
  op = Op(found - op_names);
  return found != std::end(op_names);
}

bool read_int(PyObject* object, int& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow;
  const long wide = PyLong_AsLongAndOverflow(object, &overflow);
  value = static_cast<int>(wide);
  return !overflow && wide == value;
}

bool view_into(std::span<Tensor> views, PyObject* const* objects) {
  for (size_t i = 0; i < views.size(); ++i) {
    const std::optional<Tensor> view = try_view(objects[i]);
    if (!view) return false;
    views[i] = *view;
  }
  return true;
}

PyObject* const* items(const nb::object& tuple) { return PySequence_Fast_ITEMS(tuple.ptr()); }

// Runs the call on `x` and `out`, which is null or as long. `views` has room for both. Returns a
// tuple of the outputs, or null to decline.
nb::object attempt(Communicator& communicator, Call& call, PyObject* const* x, PyObject* const* out,
                   std::span<Tensor> views) {
  const size_t count = views.size() / 2;
  const std::span<Tensor> inputs = views.first(count);
  if (!view_into(inputs, x)) return {};
  nb::object results = nb::steal(PyTuple_New(count));
  if (!results) throw nb::python_error();
  std::optional<Plan> plan;
  try {
    for (size_t i = 0; i < count; ++i) {
      nb::object result =
          out ? nb::borrow(out[i]) : new_result(call, x[i], inputs[i], communicator.size());
      PyTuple_SET_ITEM(results.ptr(), i, result.release().ptr());
    }
    const bool in_place = std::equal(x, x + count, items(results));
    if (!in_place && !view_into(views.last(count), items(results))) return {};
    call.inputs = inputs;
    call.outputs = in_place ? inputs : views.last(count);
    plan.emplace(call, communicator.rank(), communicator.size());
  } catch (const Error&) {
    return {};
  }
  {
    PythonCaller caller;
    run(communicator, *plan, caller);
  }
  if (out && count > 0) mark_written(results);
  return results;
}

nb::object on_tensor(Communicator& communicator, Call& call, PyObject* x, PyObject* out) {
  Tensor views[2];
  const nb::object results =
      attempt(communicator, call, &x, out == Py_None ? nullptr : &out, views);
  return results ? nb::borrow(items(results)[0]) : nb::none();
}

nb::object on_sequence(Communicator& communicator, Call& call, nb::handle x, nb::handle out) {
  if (!out.is_none() && !(out.type().is(x.type()) && nb::len(out) == nb::len(x))) return nb::none();
  // These keep the tensors alive, whatever other threads do to the user's lists.
  const nb::tuple inputs(x), outputs(out.is_none() || out.is(x) ? nb::handle(inputs) : out);
  std::vector<Tensor> views(2 * inputs.size());
  const nb::object results =
      attempt(communicator, call, items(inputs), out.is_none() ? nullptr : items(outputs), views);
  if (!results) return nb::none();
  if (!out.is_none()) return nb::borrow(out);
  return PyList_CheckExact(x.ptr()) ? nb::list(results) : results;
}

nb::object shortcut(nb::handle group, int collective, nb::handle x, nb::handle out, nb::handle op,
                    nb::handle root, nb::handle split_axis, nb::handle concat_axis) {
  const nb::object holder = nb::getattr(group, communicator_attribute, nb::none());
  Call call = {.collective = Collective(collective)};
  if (!holder.type().is(communicator_type) || !read_op(op.ptr(), call.op) ||
      !read_int(root.ptr(), call.root) || !read_int(split_axis.ptr(), call.split_axis) ||
      !read_int(concat_axis.ptr(), call.concat_axis)) {
    return nb::none();
  }
  Communicator& communicator = *nb::inst_ptr<Communicator>(holder);
  if (call.collective == Collective::kBarrier) {
    {
      PythonCaller caller;
      agree(communicator, call, caller);
    }
    return nb::bool_(true);
  }
  if (PyList_CheckExact(x.ptr()) || PyTuple_CheckExact(x.ptr())) {
    return on_sequence(communicator, call, x, out);
  }
  return on_tensor(communicator, call, x.ptr(), out.ptr());
}

nb::object shortcut_leaves(nb::handle group, nb::handle call, nb::list x, nb::handle out) {
  const nb::object holder = nb::getattr(group, communicator_attribute, nb::none());
  if (!holder.type().is(communicator_type)) return nb::none();
  const OwnedCall owned(call, nb::tuple(), nb::none());
  Call with_tensors = owned.get();
  return on_sequence(*nb::inst_ptr<Communicator>(holder), with_tensors, x, out);
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  communicator_attribute = PyUnicode_InternFromString("_shortcut");
  communicator_type = nb::type<Communicator>();
  for (size_t i = 0; i < std::size(kOpNames); ++i) {
    op_names[i] = PyUnicode_InternFromString(kOpNames[i]);
  }
  const auto anything = nb::arg().none();
  module.def("shortcut", shortcut, anything, nb::arg(), anything, anything, anything, anything,
             anything, anything,
             nb::sig("def shortcut(group: object, collective: int, x: object, out: object, "
                     "op: object, root: object, split_axis: object, concat_axis: object, /) "
                     "-> object"),
             "Runs a collective on the Communicator in `group._shortcut`. None means declined.");
  module.def("shortcut_leaves", shortcut_leaves, anything, nb::arg(), nb::arg(), anything,
             nb::sig("def shortcut_leaves(group: object, call: object, x: object, out: object, /)"
                     " -> list[object] | None"),
             "The same, for a pytree that Python has taken apart.");
}

}  // namespace jtcoll::python
