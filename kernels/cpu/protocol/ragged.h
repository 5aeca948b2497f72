// The rows of a ragged collective: an all-to-all whose blocks have any lengths.
#pragma once

#include <span>

#include "protocol/communicator.h"

namespace jtcoll {

using Bytes = std::span<std::byte>;

// Sends `sources[r]` to rank r, and fills `targets[r]` with what rank r sends. The ranks must
// already agree on the lengths. No target may overlap another block.
void exchange_rows(Communicator& communicator, std::span<const Bytes> sources,
                   std::span<const Bytes> targets, Caller& caller);

}  // namespace jtcoll
