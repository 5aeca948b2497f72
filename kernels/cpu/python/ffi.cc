// XLA's FFI handlers.
#include "bindings.h"

namespace jtcoll::python {

void bind_ffi(nb::module_&) {}

}  // namespace jtcoll::python
