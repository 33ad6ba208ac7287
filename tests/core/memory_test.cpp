#include <algorithm>
#include <random>
#include <thread>

#include "shardgrad/core/array.h"
#include "support/checks.h"

namespace {

using sg::detail::Allocator;
using sg::detail::Array;
using support::fails_with;

constexpr std::int64_t mib = 1 << 20;

/// A new thread has a new allocator, whose counters start at zero.
void on_new_thread(const std::function<void()>& body) { std::thread(body).join(); }

TEST(Allocator, CountsLiveAndPeakBytes) {
  on_new_thread([] {
    const sg::Tensor kept = sg::empty({10});
    sg::empty({100}, {.dtype = sg::float64});
    EXPECT_EQ(sg::memory_stats().live_bytes, 40);
    EXPECT_EQ(sg::memory_stats().peak_bytes, 840);
    sg::reset_peak_memory_stats();
    EXPECT_EQ(sg::memory_stats().peak_bytes, 40);
  });
}

TEST(Allocator, CountsEachThreadAndDeviceApart) {
  const sg::Tensor elsewhere = sg::empty({1000});
  on_new_thread([] {
    const sg::Device second = sg::Device::parse("cpu:1");
    const sg::Tensor kept = sg::empty({10}, {.device = second});
    EXPECT_EQ(sg::memory_stats().peak_bytes, 0);
    EXPECT_EQ(sg::memory_stats(second).live_bytes, 40);
  });
}

TEST(Allocator, AsksTheSystemForNothingOnceWarm) {
  Allocator allocator;
  for (int step = 0; step < 5; ++step) {
    std::byte* first = allocator.allocate(200 * mib);
    std::byte* second = allocator.allocate(300 * mib);
    allocator.deallocate(first, 200 * mib);
    allocator.deallocate(second, 300 * mib);
    EXPECT_EQ(allocator.stats().system_allocations, 2);
  }
}

TEST(Allocator, MergesAFreedBlockWithBothNeighbours) {
  Allocator allocator;
  std::array<std::byte*, 4> blocks{};
  for (std::byte*& block : blocks) block = allocator.allocate(mib);
  for (const int index : {0, 2, 1}) allocator.deallocate(blocks.at(index), mib);
  std::byte* merged = allocator.allocate(3 * mib);
  EXPECT_EQ(merged, blocks[0]);
  allocator.deallocate(merged, 3 * mib);
  allocator.deallocate(blocks[3], mib);
}

TEST(Allocator, KeepsBlocksAlignedAndApartUnderRandomUse) {
  Allocator allocator;
  std::mt19937 random(1);
  std::map<std::byte*, std::int64_t> live;
  for (int round = 0; round < 3000; ++round) {
    const auto bytes = static_cast<std::int64_t>(random() % (std::uint64_t{1} << random() % 27));
    const auto [block, fresh] = live.emplace(allocator.allocate(bytes), bytes);
    ASSERT_TRUE(fresh);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block->first) % Allocator::alignment, 0U);
    const auto overlaps_next = [&](auto it) {
      return std::next(it) != live.end() && it->first + it->second > std::next(it)->first;
    };
    ASSERT_FALSE(overlaps_next(block) ||
                 (block != live.begin() && overlaps_next(std::prev(block))));
    if (live.size() < 80) continue;
    const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
    allocator.deallocate(victim->first, victim->second);
    live.erase(victim);
  }
  EXPECT_GT(allocator.stats().system_allocations, 1);
  for (const auto& [start, bytes] : live) allocator.deallocate(start, bytes);
  allocator.empty_cache();
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
}

TEST(Allocator, CreditsItsOwnThreadWhenAnotherFrees) {
  const std::int64_t before = sg::memory_stats().live_bytes;
  sg::Tensor travelling = sg::empty({1000});
  on_new_thread([&] {
    travelling = {};
    EXPECT_EQ(sg::memory_stats().live_bytes, 0);
  });
  EXPECT_EQ(sg::memory_stats().live_bytes, before);
}

TEST(Allocator, OutlivesItsThreadWhileTensorsDo) {
  sg::Tensor survivor;
  on_new_thread([&] { survivor = sg::full({1000}, 2.0); });
  EXPECT_EQ(survivor.sum().item(), 2000);
}

TEST(Allocator, ReportsOutOfMemoryAndCarriesOn) {
  const std::int64_t before = sg::memory_stats().live_bytes;
  EXPECT_TRUE(fails_with([] { sg::empty({std::int64_t{1} << 55}); },
                         {"out of memory", "144115188075855872 bytes"}));
  EXPECT_EQ(sg::memory_stats().live_bytes, before);
  EXPECT_EQ(sg::ones({3}).sum().item(), 3);
}

TEST(Allocator, EmptyCacheReturnsOnlyWhatIsFree) {
  on_new_thread([] {
    sg::Tensor gap = sg::empty({5 * mib});
    sg::Tensor kept = sg::ones({mib});
    gap = {};
    sg::empty_cache();
    EXPECT_EQ(kept.sum().item(), mib);
    kept = {};
    sg::empty_cache();
    EXPECT_EQ(sg::memory_stats().reserved_bytes, 0);
  });
}

TEST(Storage, IsReleasedAndRefilledUnderItsViews) {
  const Array whole = Array::released({4}, sg::float32, sg::cpu, "block 3 is not gathered");
  const Array tail = whole.narrow(0, 2, 2);
  const std::int64_t before = sg::memory_stats().live_bytes;
  for (const float value : {1.0F, 2.0F}) {
    EXPECT_TRUE(fails_with([&] { tail.data<float>(); }, {"block 3 is not gathered"}));
    whole.storage().acquire();
    whole.storage().acquire();
    EXPECT_EQ(sg::memory_stats().live_bytes, before + 16);
    whole.data<float>()[2] = value;
    EXPECT_EQ(tail.data<float>()[0], value);
    whole.storage().release();
    whole.storage().release();
    EXPECT_EQ(sg::memory_stats().live_bytes, before);
  }
  EXPECT_EQ(whole.storage().version(), 0U);
}

}  // namespace
