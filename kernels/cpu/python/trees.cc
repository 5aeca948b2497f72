// Takes plain pytrees apart and builds them again, faster than Python can.
//
// A plain pytree is made of lists, tuples, None, and dicts or OrderedDicts whose keys are strings
// or integers. Its outline is a flat tuple, which Python can look up in a cache:
//
//   a leaf        Ellipsis
//   None          None
//   a container   its type, its length, then each child, after its key if it has one
//
// Leaves are in the outline's order. The order in which they travel is for jtcoll/_tree.py to say.
#include "bindings.h"

namespace jtcoll::python {
namespace {

using namespace nb::literals;

// Python takes anything deeper, and reports a tree that contains itself.
constexpr int kDeepest = 32;

bool is_mapping(nb::handle type) {
  return type.is(nb::handle(&PyDict_Type)) || type.is(nb::handle(&PyODict_Type));
}

class Opener {
 public:
  // Returns false unless the tree is plain, with Torch tensors for leaves.
  bool add(nb::object tree, int depth = 0) {
    if (is_plain_tensor(tree)) {
      leaves.append(tree);
      outline.append(nb::handle(Py_Ellipsis));
      return true;
    }
    if (tree.is_none()) {
      outline.append(tree);
      return true;
    }
    const bool keyed = is_mapping(tree.type());
    if (!(keyed || PyList_CheckExact(tree.ptr()) || PyTuple_CheckExact(tree.ptr())) ||
        depth == kDeepest) {
      return false;
    }
    outline.append(tree.type());
    outline.append(nb::len(tree));
    const auto add_item = [&](nb::handle key, nb::handle child) {
      // Other keys can be equal and yet print differently, as 1 and True do.
      if (!PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr())) return false;
      outline.append(key);
      return add(nb::borrow(child), depth + 1);
    };
    if (PyDict_CheckExact(tree.ptr())) {
      for (const auto [key, child] : nb::borrow<nb::dict>(tree)) {
        if (!add_item(key, child)) return false;
      }
      return true;
    }
    for (const nb::handle each : tree) {
      if (!(keyed ? add_item(each, nb::object(tree[each])) : add(nb::borrow(each), depth + 1)))
        return false;
    }
    return true;
  }

  nb::list outline, leaves;
};

class Builder {
 public:
  Builder(nb::handle outline, nb::handle leaves) : outline_(outline), leaves_(leaves) {}

  nb::object build() {
    const nb::object type = next();
    if (type.is_none()) return type;
    if (type.is(nb::handle(Py_Ellipsis))) return leaves_[leaves_taken_++];
    size_t length = nb::cast<size_t>(next());
    if (is_mapping(type)) {
      const nb::object mapping = type();
      while (length--) {
        const nb::object key = next();
        mapping[key] = build();
      }
      return mapping;
    }
    nb::list children;
    while (length--) children.append(build());
    return type.is(children.type()) ? nb::object(children) : nb::tuple(children);
  }

 private:
  nb::object next() { return outline_[outline_taken_++]; }

  nb::handle outline_, leaves_;
  size_t outline_taken_ = 0, leaves_taken_ = 0;
};

}  // namespace

void bind_trees(nb::module_& module) {
  module.def(
      "open_tree",
      [](nb::object tree) -> nb::object {
        Opener opener;
        if (!opener.add(tree)) return nb::none();
        return nb::make_tuple(nb::tuple(opener.outline), opener.leaves);
      },
      nb::arg().none(),
      nb::sig("def open_tree(tree: object, /) -> tuple[tuple[object, ...], list[object]] | None"),
      "The outline and the leaves, or None unless it is a plain pytree of plain tensors.");
  module.def(
      "build_tree",
      [](nb::handle outline, nb::handle leaves) { return Builder(outline, leaves).build(); },
      nb::sig("def build_tree(outline: tuple[object, ...], leaves: object, /) -> object"),
      "The reverse. `leaves` is a sequence with an item for each of the outline's.");
}

}  // namespace jtcoll::python
