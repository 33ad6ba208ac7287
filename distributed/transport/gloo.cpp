#include "shardgrad/distributed/transport/gloo.h"

#include "shardgrad/core/check.h"

#ifdef SHARDGRAD_WITH_GLOO

#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <map>
#include <thread>

#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/transport/cores.h"

namespace shardgrad::detail {
namespace {

using namespace std::chrono_literals;
using gloo::transport::UnboundBuffer;

/// Ends waits at their deadlines. Gloo's own timeout would close every connection, and the other
/// ranks would then blame this one instead of the one that is late.
class Timekeeper {
 public:
  /// False if the deadline came first.
  bool wait(UnboundBuffer& buffer, bool sending, Clock::time_point deadline) {
    constexpr std::chrono::milliseconds never = std::chrono::years(1);
    const auto watch = [&](bool on) {
      const std::scoped_lock lock(mutex_);
      on ? static_cast<void>(deadlines_[&buffer] = deadline)
         : static_cast<void>(deadlines_.erase(&buffer));
    };
    watch(true);
    const std::shared_ptr<void> watched(nullptr, [&](void* /*nothing*/) { watch(false); });
    return sending ? buffer.waitSend(never) : buffer.waitRecv(never);
  }

 private:
  void patrol(const std::stop_token& stop) {
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    while (!stopped.wait_for(lock, stop, 50ms, [&] { return stop.stop_requested(); })) {
      for (const auto& [buffer, deadline] : deadlines_) {
        if (Clock::now() < deadline) continue;
        buffer->abortWaitSend();
        buffer->abortWaitRecv();
      }
    }
  }

  std::mutex mutex_;
  std::map<UnboundBuffer*, Clock::time_point> deadlines_;
  std::jthread thread_{[this](const std::stop_token& stop) { patrol(stop); }};
};

class GlooTransport : public Transport {
 public:
  explicit GlooTransport(const RendezvousSettings& settings)
      : Transport("gloo", settings.rank, settings.world_size) {}

  /// Returns the address at which this rank awaits each peer.
  Fields listen(const std::string& host, Clock::time_point deadline) {
    gloo::transport::tcp::attr where;
    const char* interface = std::getenv("GLOO_SOCKET_IFNAME");
    (interface != nullptr ? where.iface : where.hostname) = interface != nullptr ? interface : host;
    // Gloo's thread is started from a `Stream`, to inherit its short time slice. That thread spins
    // while a connection is locked. As a batch thread, it does not take the core from the thread
    // that holds the lock when it wakes up.
    const auto start_thread = [&] {
      const sched_param no_priority{};
      sched_setscheduler(0, SCHED_BATCH, &no_priority);
      device_ = gloo::transport::tcp::CreateDevice(where);
    };
    Stream().submit(start_thread).wait();
    context_ = device_->createContext(rank(), size());
    context_->setTimeout(
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now() + 1s));
    Fields addresses(size());
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const std::vector<char> bytes = context_->createPair(peer)->address().bytes();
      addresses[peer].assign(bytes.begin(), bytes.end());
    }
    return addresses;
  }

  void connect(int peer, std::string_view address) {
    context_->getPair(peer)->connect({address.begin(), address.end()});
  }

  std::vector<int> run(Exchange& exchange, Clock::time_point deadline) override {
    struct Transfer {
      std::unique_ptr<UnboundBuffer> buffer;
      int peer;
      bool sending;
    };
    std::vector<Transfer> transfers;
    std::vector<int> lost;
    for (const bool sending : {false, true}) {
      for (const auto& [peer, bytes, channel] : sending ? exchange.sends : exchange.receives) {
        if (bytes.empty()) continue;
        auto buffer = context_->createUnboundBuffer(bytes.data(), bytes.size());
        try {
          sending ? buffer->send(peer, channel) : buffer->recv(peer, channel);
          transfers.push_back({std::move(buffer), peer, sending});
        } catch (const gloo::IoException&) {
          lost.push_back(peer);
        }
      }
    }

    std::vector<int> absent;
    for (const auto& [buffer, peer, sending] : transfers) {
      const Clock::time_point soon = Clock::now() + 20ms;
      try {
        if (!timekeeper_.wait(*buffer, sending, lost.empty() ? std::max(deadline, soon) : soon))
          absent.push_back(peer);
      } catch (const gloo::IoException&) {
        lost.push_back(peer);
      }
    }
    // Those that are gone by the deadline have most likely just given up on the same absent rank.
    if (!lost.empty() && (absent.empty() || Clock::now() < deadline)) throw LostPeers(lost);
    if (absent.empty() && exchange.consume) exchange.consume();
    return absent;
  }

 private:
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  Timekeeper timekeeper_;
};

}  // namespace

ProcessJob join_gloo_job(const RendezvousSettings& settings) {
  // Gloo writes to its sockets with writev, so a dead peer would kill this rank without a word.
  if (const auto previous = std::signal(SIGPIPE, SIG_IGN); previous != SIG_DFL)
    std::signal(SIGPIPE, previous);

  auto transport = std::make_unique<GlooTransport>(settings);
  ProcessJob job{.ranks_sharing_cores = 0, .local_size = 0};
  const cpu_set_t own_cores = usable_cores();
  try {
    enum Card : std::uint8_t { machine_field, cores_field, address_field };
    std::string machine;
    const Fields cards = rendezvous(settings, [&](const std::string& host) {
      machine = host;
      std::string cores(reinterpret_cast<const char*>(&own_cores), sizeof own_cores);
      cores.erase(cores.find_last_not_of('\0') + 1);  // rank 0 must hold N x N of these
      Fields own = transport->listen(host, settings.deadline);
      for (std::string& address : own) address = encode_message({machine, cores, address});
      return own;
    });
    for (int peer = 0; peer < settings.world_size; ++peer) {
      const Fields card = decode_message(cards[peer]).value();
      if (peer == settings.rank) {
        job.local_rank = job.local_size;
      } else {
        transport->connect(peer, card.at(address_field));
      }
      if (card[machine_field] != machine) continue;
      ++job.local_size;
      cpu_set_t cores{};
      card[cores_field].copy(reinterpret_cast<char*>(&cores), sizeof cores);
      if (overlap(cores, own_cores)) ++job.ranks_sharing_cores;
    }
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail("Gloo cannot connect the ranks: {}", error.what());
  }
  job.world = std::move(transport);
  return job;
}

}  // namespace shardgrad::detail

#else

namespace shardgrad::detail {

ProcessJob join_gloo_job(const RendezvousSettings& /*settings*/) {
  fail("backend gloo: this build has no Gloo; install it and build again");
}

}  // namespace shardgrad::detail

#endif
