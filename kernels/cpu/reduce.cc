#include "reduce.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jtcoll {

// reduce_kernels.cc is compiled once for each of these namespaces.
namespace avx512 {
ReduceFn find(DType, Op);
void stream(std::byte*, const std::byte*, size_t);
}  // namespace avx512
namespace avx2 {
ReduceFn find(DType, Op);
void stream(std::byte*, const std::byte*, size_t);
}  // namespace avx2
namespace portable {
ReduceFn find(DType, Op);
void stream(std::byte*, const std::byte*, size_t);
}  // namespace portable

namespace {

#if defined(__x86_64__)
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR's FZ.
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

}  // namespace

const VectorPath kVectorPaths[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, avx512::find, avx512::stream},
    {"avx2", has_avx2, avx2::find, avx2::stream},
#endif
    {"portable", [] { return true; }, portable::find, portable::stream},
    {},
};

const VectorPath& vector_path() {
  static const VectorPath* const widest = [] {
    const VectorPath* path = kVectorPaths;
    while (!path->runs_here()) ++path;
    return path;
  }();
  return *widest;
}

KeepSubnormals::KeepSubnormals() : saved_mode_(float_mode()) {
  if (saved_mode_ & kFlushBits) set_float_mode(saved_mode_ & ~kFlushBits);
}

KeepSubnormals::~KeepSubnormals() {
  if (saved_mode_ & kFlushBits) set_float_mode(saved_mode_);
}

}  // namespace jtcoll
