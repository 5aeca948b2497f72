#include "wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace jtcoll {
namespace {

using namespace std::chrono_literals;

// Longer than a peer takes over one chunk, so that ranks in step make no system calls.
constexpr Seconds kSpinFor = 50us;
// A few times the cost of sleeping and being woken.
constexpr Seconds kYieldUntil = 300us;
constexpr Seconds kLongestNap = 50ms;

}  // namespace

void futex_wait(const void* word, uint32_t expected, Seconds limit) {
  const auto nanoseconds = std::chrono::ceil<std::chrono::nanoseconds>(limit).count();
  const timespec relative = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, word, FUTEX_WAIT, expected, &relative, nullptr, 0);
}

void futex_wake(const void* word) {
  syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Pace::check_clock() {
  const Clock::time_point now = Clock::now();
  if (start_ == Clock::time_point()) {
    start_ = now;
    caller_.let_others_run();
  }
  if (now - start_ >= kYieldUntil) return false;
  if (spun_ && now - start_ < kSpinFor) {
    spins_ = kSpinsBetweenClockReads;
  } else {
    sched_yield();
  }
  return true;
}

bool Pace::is_long() const { return Clock::now() - start_ >= kLongestNap; }

Seconds Pace::nap() const {
  return std::clamp(timeout_ - Seconds(Clock::now() - start_), Seconds(0), kLongestNap);
}

}  // namespace jtcoll
