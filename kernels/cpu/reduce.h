// Element-wise reductions, with the vector width chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "dtype.h"

namespace jtcoll {

enum class Op : uint8_t { kSum, kMean, kProd, kMin, kMax, kAnd, kOr, kXor };

inline constexpr const char* kOpNames[] = {"sum", "mean", "prod", "min", "max", "and", "or", "xor"};

// Combines `bytes` of each source, first to last, into `out` and, unless it is null, `copy`.
// Either may be one of the sources. Nothing need be aligned.
using ReduceFn = void (*)(std::byte* out, std::byte* copy, const std::byte* const* sources,
                          int count, size_t bytes);

// A memcpy that leaves its destination out of the caches, where the CPU can.
using StreamFn = void (*)(std::byte* to, const std::byte* from, size_t bytes);

// Every path gives the same bits, apart from the payload of a NaN.
struct VectorPath {
  const char* name;
  bool (*runs_here)();
  ReduceFn (*find)(DType, Op);  // Null where the op means nothing for the dtype.
  StreamFn stream;
};

// The paths of this build, widest first, ended by one whose name is null.
extern const VectorPath kVectorPaths[];

// The widest path that this CPU has.
const VectorPath& vector_path();

// Keeps subnormal numbers in this thread while it lives. XLA's threads flush them to zero, as does
// torch.set_flush_denormal, and that would make the result depend on which rank computed it.
class KeepSubnormals {
 public:
  KeepSubnormals();
  ~KeepSubnormals();
  KeepSubnormals(const KeepSubnormals&) = delete;

 private:
  uint64_t saved_mode_;
};

}  // namespace jtcoll
