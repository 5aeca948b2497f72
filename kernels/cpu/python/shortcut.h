// What the shortcuts of collectives and of transfers share.
#pragma once

#include "bindings.h"

namespace jtcoll::python {

// Returns false unless `object` is an int, of no subclass, that fits.
bool read(PyObject* object, int& value);

// A group's attribute, if it has that type and nothing observes the call. Otherwise null.
nb::object holder_of(nb::handle group, PyObject* attribute, nb::handle type);

// What holds the group's communicator, or null if a collective may not take the shortcut.
nb::object communicator_of(nb::handle group);

// Runs a collective on one tensor as the group's engine in Python has run it before. Returns the
// result, or None to decline.
nb::object try_repeat(nb::handle group, const Call& call, nb::handle x, nb::handle out);

// The tensor that `allocate` returns, or null if there is no memory for it.
nb::object try_allocate(auto allocate) {
  try {
    return allocate();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_MemoryError)) throw;
    return {};
  }
}

}  // namespace jtcoll::python
