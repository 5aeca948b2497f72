// Compiled once for each vector path, under the same rule as reduce_kernels.cc.
#include "formats.h"
#include "vector_path.h"

namespace jtcoll::JTCOLL_VECTOR_PATH {
namespace {

// Shorter turns split the runs that streaming stores combine, and longer ones overlap less.
constexpr size_t kTurnBytes = 8 * kCacheLine;

template <bool kStreamed>
[[gnu::always_inline]] inline void store(std::byte* to, Bits bits) {
#if defined(__AVX512F__)
  if (kStreamed) return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(bits));
#elif defined(__AVX2__)
  if (kStreamed) return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(bits));
#elif defined(__x86_64__)
  if (kStreamed) return _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(bits));
#endif
  __builtin_memcpy(to, &bits, kWidth);
}

template <bool kStreamed>
[[gnu::always_inline]] inline void take_turn(std::byte* to, const std::byte* from, size_t ahead) {
#pragma GCC unroll 32
  for (size_t at = 0; at < kTurnBytes; at += kWidth) {
    if (at % kCacheLine == 0) __builtin_prefetch(from + at + ahead);
    Bits bits;
    __builtin_memcpy(&bits, from + at, kWidth);
    store<kStreamed>(to + at, bits);
  }
}

}  // namespace

void move(const Move* moves, int count, size_t bytes) {
  size_t at = 0;
  for (; at + kTurnBytes <= bytes; at += kTurnBytes) {
    // What lies past the end may be a line that a peer is writing.
    const size_t ahead = at + 2 * kTurnBytes <= bytes ? kTurnBytes : 0;
    for (int i = 0; i < count; ++i) {
      const auto [to, from, streamed] = moves[i];
      streamed ? take_turn<true>(to + at, from + at, ahead)
               : take_turn<false>(to + at, from + at, ahead);
    }
  }
  for (int i = 0; i < count; ++i) {
    if (at < bytes) __builtin_memcpy(moves[i].to + at, moves[i].from + at, bytes - at);
#if defined(__x86_64__)
    if (moves[i].streamed) _mm_sfence();  // Release stores do not order streaming ones.
#endif
  }
}

}  // namespace jtcoll::JTCOLL_VECTOR_PATH
