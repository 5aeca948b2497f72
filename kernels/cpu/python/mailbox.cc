// Bindings of point-to-point messages.
#include "bindings.h"

namespace jtcoll::python {

void bind_mailbox(nb::module_&) {}

}  // namespace jtcoll::python
