// The usual call, from a user's arguments to the result with no Python in between.
//
// It takes a plain CPU tensor, or a list or tuple of them. Whatever is unusual or wrong it declines
// before it communicates, and leaves to Python, which handles it or words the error.
#include "bindings.h"
#include "collectives.h"

namespace jtcoll::python {
namespace {

PyObject* communicator_attribute;
PyObject* op_names[std::size(kOpNames)];

bool read_op(PyObject* name, Op& op) {
  if (!PyUnicode_CheckExact(name)) return false;
  for (size_t i = 0; i < std::size(op_names); ++i) {
    if (name != op_names[i] && PyUnicode_Compare(name, op_names[i]) != 0) continue;
    op = Op(i);
    return true;
  }
  return false;
}

bool read_int(PyObject* object, int& value) {
  return PyLong_CheckExact(object) && nb::try_cast(nb::handle(object), value);
}

bool is_sequence(nb::handle object) {
  return PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr());
}

bool view_into(const nb::tuple& objects, std::vector<Tensor>& views) {
  for (const nb::handle object : objects) {
    const std::optional<Tensor> view = try_view(object);
    if (!view) return false;
    views.push_back(*view);
  }
  return true;
}

// Returns the outputs, or nothing to decline. The tuples keep the tensors alive, whatever other
// threads do to the user's lists.
std::optional<nb::tuple> attempt(Communicator& communicator, Call call, const nb::tuple& inputs,
                                 std::optional<nb::tuple> outputs) {
  const size_t count = inputs.size();
  const bool given = outputs.has_value(), in_place = given && outputs->is(inputs);
  std::vector<Tensor> views;
  views.reserve(2 * count);
  std::optional<Plan> plan;
  try {
    if (!view_into(inputs, views)) return {};
    if (!given) {
      nb::list made;
      std::vector<int64_t> shape;
      for (size_t i = 0; i < count; ++i) {
        result_shape(call, views[i], communicator.size(), shape);
        made.append(new_tensor(inputs[i], shape));
      }
      outputs = nb::tuple(made);
    }
    if (!in_place && !view_into(*outputs, views)) return {};
    call.inputs = std::span(views).first(count);
    call.outputs = std::span(views).subspan(in_place ? 0 : count);
    plan.emplace(call, communicator.rank(), communicator.size());
  } catch (const Error&) {
    return {};
  }
  {
    PythonCaller caller;
    run(communicator, *plan, caller);
  }
  if (given && count > 0) mark_written(*outputs);
  return outputs;
}

nb::object shortcut(nb::handle group, int collective, nb::handle x, nb::handle out, nb::handle op,
                    nb::handle root, nb::handle split_axis, nb::handle concat_axis) {
  const nb::object holder = nb::getattr(group, communicator_attribute, nb::none());
  Communicator* communicator;
  Call call = {.collective = Collective(collective)};
  if (holder.is_none() || !nb::try_cast(holder, communicator) || !read_op(op.ptr(), call.op) ||
      !read_int(root.ptr(), call.root) || !read_int(split_axis.ptr(), call.split_axis) ||
      !read_int(concat_axis.ptr(), call.concat_axis)) {
    return nb::none();
  }
  if (call.collective == Collective::kBarrier) {
    {
      PythonCaller caller;
      agree(*communicator, call, caller);
    }
    return nb::bool_(true);
  }

  const bool many = is_sequence(x);
  if (many && !out.is_none() && !out.type().is(x.type())) return nb::none();
  const auto leaves = [&](nb::handle tree) {
    return many ? nb::tuple(tree) : nb::make_tuple(tree);
  };
  const nb::tuple inputs = leaves(x);
  std::optional<nb::tuple> outputs;
  if (!out.is_none()) outputs = out.is(x) ? inputs : leaves(out);

  outputs = attempt(*communicator, call, inputs, std::move(outputs));
  if (!outputs) return nb::none();
  if (!out.is_none()) return nb::borrow(out);
  if (!many) return (*outputs)[0];
  return PyList_CheckExact(x.ptr()) ? nb::object(nb::list(*outputs)) : nb::object(*outputs);
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  communicator_attribute = PyUnicode_InternFromString("_shortcut");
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
}

}  // namespace jtcoll::python
