#include <doctest/doctest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <future>

#include "protocol/collectives.h"
#include "protocol/peer_memory.h"
#include "protocol/ragged.h"
#include "ranks.h"

namespace jtcoll::tests {
namespace {

constexpr int64_t kBlock = kSingleCopyFromBytes / sizeof(int32_t) + 5;

// These tests are skipped where no single copy is possible, as under QEMU.
bool host_forbids_single_copies() {
  int from = 0, to;
  const iovec local = {&to, sizeof to}, remote = {&from, sizeof from};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) < 0;
}

// As a container's filter would, for the calling thread alone.
void forbid_single_copies() {
  sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program = {std::size(rules), rules};
  REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

// Consecutive numbers, `stride` elements apart.
struct Numbers {
  Numbers(int64_t length, int first, int64_t stride = 1)
      : length(length), stride(stride), values(length * stride) {
    for (int64_t i = 0; i < length; ++i) values[i * stride] = first + i;
  }
  Tensor tensor() {
    return {reinterpret_cast<std::byte*>(values.data()), DType::kInt32, {&length, 1}, &stride};
  }
  bool block_starts_at(int block, int first) const {
    for (int64_t i = 0; i < kBlock; ++i) {
      if (values[(block * kBlock + i) * stride] != first + i) return false;
    }
    return true;
  }

  int64_t length, stride;
  std::vector<int32_t> values;
};

// Checks an all_to_all, and returns its algorithm.
std::string all_to_all(Communicator& group, int64_t stride = 1) {
  const int rank = group.rank(), size = group.size();
  Numbers x(size * kBlock, rank, stride), y(size * kBlock, -1);
  const Tensor input = x.tensor(), output = y.tensor();
  PlainCaller caller;
  run(group, {.collective = Collective::kAllToAll, .inputs = {&input, 1}, .outputs = {&output, 1}},
      caller);
  for (int peer = 0; peer < size; ++peer) CHECK(y.block_starts_at(peer, peer + rank * kBlock));
  return caller.algorithm;
}

TEST_CASE("a large all_to_all is copied once, unless one rank cannot take part" *
          doctest::skip(host_forbids_single_copies())) {
  on_ranks(2, [](Communicator& group) {
    CHECK(all_to_all(group) == "one copy, by the kernel");
    CHECK(all_to_all(group, group.rank() + 1) == "one shot, staged");
    CHECK(all_to_all(group) == "one copy, by the kernel");
    if (group.rank() == 1) forbid_single_copies();
    for (int again = 0; again < 2; ++again) CHECK(all_to_all(group) == "one shot, staged");
  });
}

// Blocks that are empty, tiny, a few lanes long or large enough to be lent, in turn.
void exchange_mixed_rows(Communicator& group, int round) {
  const int rank = group.rank();
  const auto block = [&](int from, int to) {
    constexpr int64_t kLengths[] = {0, 3, kBlock, kBlock / 2, 1000};
    return Numbers(kLengths[(2 * from + to + round) % 5], 100 * from + 10 * to + round).values;
  };
  std::vector<std::vector<int32_t>> sent, received;
  std::vector<Bytes> sources, targets;
  for (int peer = 0; peer < group.size(); ++peer) {
    sources.push_back(std::as_writable_bytes(std::span(sent.emplace_back(block(rank, peer)))));
    received.emplace_back(block(peer, rank).size(), -1);
    targets.push_back(std::as_writable_bytes(std::span(received.back())));
  }
  PlainCaller caller;
  exchange_rows(group, sources, targets, caller);
  for (int peer = 0; peer < group.size(); ++peer) CHECK((received[peer] == block(peer, rank)));
}

TEST_CASE("ragged rows arrive, before and after one rank is refused single copies" *
          doctest::skip(host_forbids_single_copies())) {
  for (const int size : {1, 2, 3}) {
    on_ranks(size, [](Communicator& group) {
      for (int round = 0; round < 10; ++round) {
        if (round == 5 && group.rank() == 0) forbid_single_copies();
        exchange_mixed_rows(group, round);
      }
    });
  }
}

TEST_CASE("ragged rows that their sender has taken back are not accepted" *
          doctest::skip(host_forbids_single_copies())) {
  struct Polling final : Caller {
    std::function<void()> action;
    void poll() override { action(); }
  };
  std::promise<void> waiting, taken_back;
  on_ranks(2, [&](Communicator& group) {
    std::vector<std::byte> rows(kSingleCopyFromBytes);
    const Bytes nothing[2], from_first[] = {rows, {}}, to_second[] = {{}, rows};
    Polling caller;
    if (group.rank() == 0) {
      waiting.get_future().wait();
      caller.action = [] { throw std::runtime_error("interrupted"); };
      CHECK_THROWS_WITH(exchange_rows(group, to_second, nothing, caller), "interrupted");
      return taken_back.set_value();
    }
    caller.action = [&] {
      waiting.set_value();
      taken_back.get_future().wait();
    };
    CHECK_THROWS_WITH(exchange_rows(group, nothing, from_first, caller),
                      doctest::Contains("Rank 0 was interrupted"));
  });
}

}  // namespace
}  // namespace jtcoll::tests
