#include <nccl.h>

#include <algorithm>
#include <array>
#include <deque>
#include <thread>
#include <utility>

#include "cuda_sim/tests/support.h"

namespace cuda_sim {
namespace {

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  EXPECT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
  return state;
}

ncclResult_t finish(ncclComm_t comm, ncclResult_t status) {
  while (status == ncclInProgress) {
    std::this_thread::yield();
    status = state_of(comm);
  }
  return status;
}

/// Runs `body` on two threads, each with a device and a communicator, which is aborted if left.
void on_two_ranks(bool blocking, const std::function<void(int, ncclComm_t&)>& body) {
  pretend_separate_processes(true);  // each allocates while the other may have launched
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  const auto run = [&](int rank) {
    ok(cudaSetDevice(rank));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t status = ncclCommInitRankConfig(&comm, 2, id, rank, &config);
    EXPECT_EQ(status, blocking ? ncclSuccess : ncclInProgress);
    ASSERT_EQ(finish(comm, status), ncclSuccess);
    body(rank, comm);
    EXPECT_EQ(ncclCommAbort(comm), ncclSuccess);
  };
  const std::jthread first(run, 0);
  const std::jthread second(run, 1);
}

void run_every_call(int rank, ncclComm_t& comm) {
  const Buffer input(rank == 0 ? Floats{1, 2} : Floats{10, 20});
  const Buffer output(4);
  float* in = input.get();
  float* out = output.get();
  const auto result = [&](ncclResult_t status, int count) {
    EXPECT_EQ(finish(comm, status), ncclSuccess);
    Floats values = output.read();
    values.resize(count);
    return values;
  };
  EXPECT_THAT(result(ncclAllReduce(in, out, 2, ncclFloat, ncclAvg, comm, nullptr), 2),
              ElementsAre(5.5, 11));
  EXPECT_THAT(result(ncclReduceScatter(in, out, 1, ncclFloat, ncclSum, comm, nullptr), 1),
              ElementsAre(rank == 0 ? 11 : 22));
  EXPECT_THAT(result(ncclAllGather(in, out, 2, ncclFloat, comm, nullptr), 4),
              ElementsAre(1, 2, 10, 20));
  EXPECT_THAT(result(ncclBroadcast(in, out, 2, ncclFloat, 1, comm, nullptr), 2),
              ElementsAre(10, 20));
  ncclGroupStart();
  ncclSend(in, 1, ncclFloat, 1 - rank, comm, nullptr);
  ncclRecv(out, 1, ncclFloat, 1 - rank, comm, nullptr);
  ncclSend(in, 1, ncclFloat, rank, comm, nullptr);
  ncclRecv(out + 1, 1, ncclFloat, rank, comm, nullptr);
  EXPECT_EQ(result(ncclGroupEnd(), 2), (rank == 0 ? Floats{10, 1} : Floats{1, 10}));
  EXPECT_EQ(finish(comm, ncclCommFinalize(comm)), ncclSuccess);
  EXPECT_EQ(ncclCommDestroy(std::exchange(comm, nullptr)), ncclSuccess);
}

TEST(Nccl, EveryCallWorksUnderEverySchedule) {
  for (const bool blocking : {true, false}) {
    EXPECT_EQ(failing_schedules([&] { return on_two_ranks(blocking, run_every_call), true; }), 0);
  }
}

TEST(Nccl, ACallInProgressIsNotYetOnTheStream) {
  on_two_ranks(false, [](int, ncclComm_t comm) {
    const Buffer buffer(Floats{1});
    const auto add = [&] {
      return ncclAllReduce(buffer.get(), buffer.get(), 1, ncclFloat, ncclSum, comm, nullptr);
    };
    EXPECT_EQ(add(), ncclInProgress);
    EXPECT_EQ(add(), ncclInvalidArgument);
    EXPECT_THAT(buffer.read(), Each(1));
    EXPECT_EQ(finish(comm, ncclInProgress), ncclSuccess);
    EXPECT_THAT(buffer.read(), Each(2));
  });
}

TEST(Nccl, InPlaceMeansTheRanksOwnPart) {
  on_two_ranks(true, [](int rank, ncclComm_t comm) {
    const Buffer buffer(rank == 0 ? Floats{1, 0} : Floats{0, 2});
    float* data = buffer.get();
    EXPECT_EQ(ncclAllGather(data + 1 - rank, data, 1, ncclFloat, comm, nullptr),
              ncclInvalidArgument);
    EXPECT_EQ(ncclAllGather(data + rank, data, 1, ncclFloat, comm, nullptr), ncclSuccess);
    EXPECT_THAT(buffer.read(), ElementsAre(1, 2));
  });
}

TEST(Nccl, UnequalCallsAreAFault) {
  on_two_ranks(true, [](int rank, ncclComm_t comm) {
    const Buffer buffer(2);
    ncclAllReduce(buffer.get(), buffer.get(), 1 + rank, ncclFloat, ncclSum, comm, nullptr);
    EXPECT_NE(cudaDeviceSynchronize(), cudaSuccess);
  });
  EXPECT_THAT(take_fault(), HasSubstr("mismatched calls"));
}

TEST(Nccl, TwoRanksCannotShareADevice) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclComm_t first = nullptr;
  ncclComm_t second = nullptr;
  ncclGroupStart();
  ncclCommInitRank(&first, 2, id, 0);
  ncclCommInitRank(&second, 2, id, 1);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("Duplicate GPU"));
}

TEST(Nccl, OnlyAbortingEndsAFailedCollective) {
  for (const bool reported : {true, false}) {
    (reported ? fail_next_collective : hang_next_collective)(1);
    on_two_ranks(true, [&](int rank, ncclComm_t& comm) {
      const Buffer buffer(1);
      ncclAllReduce(buffer.get(), buffer.get(), 1, ncclFloat, ncclSum, comm, nullptr);
      for (int poll = 0; poll < 10; ++poll) EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
      EXPECT_EQ(state_of(comm), reported && rank == 1 ? ncclRemoteError : ncclSuccess);
      EXPECT_EQ(ncclCommAbort(std::exchange(comm, nullptr)), ncclSuccess);
      ok(cudaStreamSynchronize(nullptr));
    });
  }
}

/// Two communicators over both devices, which one thread drives.
class NcclRules : public testing::Test {
 protected:
  void SetUp() override {
    pretend_separate_processes(false);
    for (auto& ranks : comms_) {
      ncclUniqueId id;
      ncclGetUniqueId(&id);
      ncclGroupStart();
      for (const int rank : {0, 1}) {
        ok(cudaSetDevice(rank));
        ncclCommInitRank(&ranks[rank], 2, id, rank);
        buffers_.emplace_back(2);
      }
      ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
    }
  }
  void TearDown() override {
    for (const auto& ranks : comms_) std::ranges::for_each(ranks, ncclCommAbort);
    take_fault();
    ok(cudaSetDevice(0));
  }

  void add(int comm, int rank, cudaStream_t stream = nullptr) {
    cudaSetDevice(rank);
    float* data = buffers_[2 * comm + rank].get();
    ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comms_[comm][rank], stream);
  }
  void send_and_receive(int rank) {
    cudaSetDevice(rank);
    ncclSend(buffers_[rank].get(), 1, ncclFloat, 1 - rank, comms_[0][rank], nullptr);
    ncclRecv(buffers_[rank].get() + 1, 1, ncclFloat, 1 - rank, comms_[0][rank], nullptr);
  }

 private:
  std::array<std::array<ncclComm_t, 2>, 2> comms_{};
  std::deque<Buffer<>> buffers_;
};

TEST_F(NcclRules, DevicesLaunchInOneOrder) {
  for (const int rank : {0, 1}) {
    for (const int comm : {0, 1}) add(comm, rank);
  }
  EXPECT_EQ(fault_after_running(), "");
  for (const int rank : {0, 1}) {
    for (const int comm : {rank, 1 - rank}) add(comm, rank);
  }
  EXPECT_THAT(take_fault(), HasSubstr("different orders"));
}

TEST_F(NcclRules, StreamsOrderTheKernelsOfTwoCommunicators) {
  ok(cudaSetDevice(0));
  const TestStream first;
  const TestStream second;
  add(0, 0, first);
  second.wait_for(first);
  add(1, 0, second);
  EXPECT_EQ(take_fault(), "");
  add(0, 0, first);
  EXPECT_THAT(take_fault(), HasSubstr("nothing orders"));
}

TEST_F(NcclRules, SendsThatCrossNeedAGroup) {
  for (const int rank : {0, 1}) {
    ncclGroupStart();
    send_and_receive(rank);
    ncclGroupEnd();
  }
  EXPECT_EQ(fault_after_running(), "");
  for (const int rank : {0, 1}) send_and_receive(rank);
  EXPECT_THAT(take_fault(), HasSubstr("not in one group"));
}

TEST_F(NcclRules, NoDeviceWideCallWhileAKernelWaitsForALaunch) {
  void* pinned = nullptr;
  for (const int rank : {0, 1}) add(0, rank);
  ok(cudaHostAlloc(&pinned, 8, 0));
  add(0, 0);
  EXPECT_NE(cudaFreeHost(pinned), cudaSuccess);
  EXPECT_THAT(take_fault(), HasSubstr("cudaFreeHost blocks"));
}

}  // namespace
}  // namespace cuda_sim
