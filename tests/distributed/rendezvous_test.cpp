#include "shardgrad/distributed/transport/rendezvous.h"

#include <future>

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

  const Socket first = call(encode_message({"ours", "3", "1", "10", "11", "12"}));
  EXPECT_TRUE(fails_with([&] { meet(1); }, {"rank 1 is a duplicate"}));
  EXPECT_THAT(meet(2), testing::ElementsAre("127.0.0.1 02", "12", "127.0.0.1 22"));
  EXPECT_THAT(host.get(), testing::ElementsAre("127.0.0.1 00", "10", "127.0.0.1 20"));
}

TEST_F(Rendezvous, LetsARankThatHungUpJoinAgain) {
  std::future<Fields> host = start(0);
  call(encode_message({"ours", "3", "1", "old", "old", "old"}));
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
