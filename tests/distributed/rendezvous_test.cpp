#include "shardgrad/distributed/transport/rendezvous.h"

#include <sys/resource.h>

#include <future>

#include "shardgrad/distributed/transport/cores.h"
#include "shardgrad/distributed/transport/gloo.h"
#include "support/process.h"

namespace {

using namespace support;
using namespace sg::detail;
using namespace std::chrono_literals;

class Rendezvous : public testing::Test {
 protected:
  Fields meet(int rank, int size = 3, const std::string& job = "ours",
              Clock::duration timeout = 30s) const {
    return rendezvous({master, rank, size, job, "", Clock::now() + timeout},
                      [&](const std::string& host) {
                        Fields cards(size, host + ' ' + std::to_string(rank));
                        for (int peer = 0; peer < size; ++peer) cards[peer] += std::to_string(peer);
                        return cards;
                      });
  }
  std::future<Fields> start(int rank, Clock::duration timeout = 30s) const {
    return std::async(std::launch::async, [=, this] { return meet(rank, 3, "ours", timeout); });
  }
  Socket call(const std::string& bytes) const {
    Socket socket = Socket::connect(master, Clock::now() + 30s);
    socket.send(bytes, Clock::now() + 30s);
    return socket;
  }
  static void await_welcome(const Socket& socket) {
    for (std::string bytes; !decode_message(bytes);)
      ASSERT_TRUE(socket.receive(bytes, 1, Clock::now() + 30s));
  }

  Endpoint master{"127.0.0.1", free_port()};
};

TEST_F(Rendezvous, SurvivesStraysAndRefusesWhoDoesNotBelong) {
  std::future<Fields> host = start(0);
  std::vector<Socket> strays;
  strays.reserve(105);
  for (int i = 0; i < 100; ++i) strays.push_back(call(""));
  for (const std::string& junk : Fields{"GET / HTTP/1.1\r\n\r\n", "shardgr1\xFF\xFF\xFF\xFF",
                                        "shardgr1\x7F", encode_message({})})
    strays.push_back(call(junk));
  call("shard");
  EXPECT_TRUE(fails_with([&] { meet(1, 3, "theirs"); }, {"another job"}));
  EXPECT_TRUE(fails_with([&] { meet(1, 4); }, {"world size is 3, not 4"}));
  EXPECT_TRUE(fails_with([&] { meet(0); }, {"cannot listen", "in use"}));
  EXPECT_TRUE(
      fails_with([&] { Socket::connect({"127.0.0.2", master.port}, Clock::now()); }, {"refused"}))
      << "it listens on one address";

  const Socket first = call(encode_message({"ours", "3", "1"}));
  EXPECT_TRUE(fails_with([&] { meet(1); }, {"rank 1 is a duplicate"}));
  std::future<Fields> last = start(2);
  await_welcome(first);
  first.send(encode_message({"10", "11", "12"}), Clock::now() + 30s);
  EXPECT_THAT(last.get(), testing::ElementsAre("127.0.0.1 02", "12", "127.0.0.1 22"));
  EXPECT_THAT(host.get(), testing::ElementsAre("127.0.0.1 00", "10", "127.0.0.1 20"));
}

TEST_F(Rendezvous, LetsARankThatHungUpJoinAgain) {
  std::future<Fields> host = start(0);
  call(encode_message({"ours", "3", "1"}));
  EXPECT_TRUE(fails_with([&] { meet(1, 3, "theirs"); }, {"another job"}));
  std::future<Fields> again = start(1);
  EXPECT_EQ(meet(2)[1], "127.0.0.1 12");
  EXPECT_EQ(host.get()[1], "127.0.0.1 10");
  EXPECT_EQ(again.get()[0], "127.0.0.1 01");
}

TEST_F(Rendezvous, NamesWhoDidNotCome) {
  EXPECT_TRUE(fails_with([&] { meet(1, 3, "ours", 50ms); }, {"rank 0 did not answer"}));
  std::future<Fields> waiting = start(1);
  EXPECT_TRUE(fails_with([&] { meet(0, 3, "ours", 1s); }, {"rank 2 did not join"}));
  EXPECT_TRUE(fails_with([&] { waiting.get(); }, {"rank 2 did not join"}));
}

TEST_F(Rendezvous, NamesARankThatLeavesHalfway) {
  std::future<Fields> host = start(0);
  std::future<Fields> other = start(2);
  await_welcome(call(encode_message({"ours", "3", "1"})));
  EXPECT_TRUE(fails_with([&] { host.get(); }, {"rank 1 joined, but sent no address"}));
  EXPECT_THROW(other.get(), sg::Error);
}

TEST_F(Rendezvous, TheMostRanksMeetUnderTheUsualLimitOnFiles) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 4096) GTEST_SKIP() << "the hard limit on open files is " << limit.rlim_max;
  limit.rlim_cur = 1024;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  constexpr int ranks = most_rendezvous_ranks;
  std::vector<std::future<std::string>> lasts;
  lasts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    lasts.push_back(std::async(std::launch::async, [&, rank] {
      const auto cards = [&](const std::string& /*host*/) {
        return Fields(ranks, std::to_string(rank));
      };
      return rendezvous({master, rank, ranks, "ours", "", Clock::now() + 120s}, cards).back();
    }));
  }
  for (std::future<std::string>& last : lasts) EXPECT_EQ(last.get(), "1023");
}

TEST_F(Rendezvous, GlooCountsOnlyTheRanksThatShareCores) {
  const cpu_set_t usable = usable_cores();
  if (!have_gloo() || CPU_COUNT(&usable) < 2) GTEST_SKIP() << "needs Gloo and two cores";
  if (omp_get_num_places() > 0) GTEST_SKIP() << "OpenMP binds the threads";
  std::vector<int> cores;
  for (int core = 0; cores.size() < 2; ++core) {
    if (CPU_ISSET(core, &usable)) cores.push_back(core);
  }
  const auto join = [&](int rank) {
    cpu_set_t own{};
    CPU_SET(cores[rank / 2], &own);
    sched_setaffinity(0, sizeof own, &own);
    return join_gloo_job({master, rank, 3, "ours", "", Clock::now() + 60s});
  };
  std::vector<std::future<ProcessJob>> joining(3);
  for (int rank = 0; rank < 3; ++rank) joining[rank] = std::async(std::launch::async, join, rank);
  for (const std::future<ProcessJob>& job : joining) job.wait();
  for (int rank = 0; rank < 3; ++rank) {
    const ProcessJob job = joining[rank].get();
    EXPECT_EQ(job.local_rank, rank);
    EXPECT_EQ(job.ranks_sharing_cores, rank < 2 ? 2 : 1);
  }
}

TEST(RendezvousMessages, DecodeOnlyWhenWholeAndWithinLimits) {
  const Fields fields{"", "abc", std::string(300, '\0')};
  const std::string message = encode_message(fields);
  EXPECT_EQ(decode_message(message), fields);
  for (std::size_t size = 0; size < message.size(); ++size)
    EXPECT_FALSE(decode_message(message.substr(0, size)));
  EXPECT_TRUE(
      fails_with([] { decode_message(encode_message({std::string(1 << 20, ' ')}).substr(0, 12)); },
                 {"1 MiB"}));
  EXPECT_TRUE(fails_with([] { decode_message(encode_message(Fields(2000))); }, {"malformed"}));
}

}  // namespace
