#include "shardgrad/distributed/comm/communicator.h"

#include <algorithm>

namespace shardgrad::detail {

using dist::ReduceOp;
using dist::Work;

namespace {

constexpr std::chrono::duration<double> for_ever = std::chrono::years(100);

Bytes bytes_of(Signature& signature) { return std::as_writable_bytes(std::span(&signature, 1)); }

}  // namespace

Communicator::Communicator(std::unique_ptr<Transport> transport,
                           std::chrono::duration<double> timeout)
    : transport_(std::move(transport)),
      timeout_(std::min(timeout, for_ever)),
      algorithms_(rank(), size(), [this](Exchange& exchange) { exchange_data(exchange); }) {}

dist::CommStats Communicator::stats() const {
  dist::CommStats stats = stats_;
  stats.bytes_sent = bytes_sent_;
  return stats;
}

Work Communicator::all_reduce(const Array& data, ReduceOp op, std::string_view label) {
  ++stats_.all_reduces;
  return submit({Collective::all_reduce, data, label, op}, {data},
                [this, op, bytes = data.bytes(), dtype = data.dtype()] {
                  algorithms_.all_reduce(bytes, dtype, op);
                });
}

Work Communicator::all_gather(const Array& whole, const Array& own, std::string_view label) {
  ++stats_.all_gathers;
  return submit(
      {Collective::all_gather, own, label}, {whole, own},
      [this, to = whole.bytes(), from = own.bytes()] { algorithms_.all_gather(to, from); });
}

Work Communicator::reduce_scatter(const Array& own, const Array& whole, ReduceOp op,
                                  std::string_view label) {
  ++stats_.reduce_scatters;
  return submit({Collective::reduce_scatter, whole, label, op}, {whole, own},
                [this, op, to = own.bytes(), from = whole.bytes(), dtype = own.dtype()] {
                  algorithms_.reduce_scatter(to, from, dtype, op);
                });
}

Work Communicator::broadcast(const Array& data, int source, std::string_view label) {
  ++stats_.broadcasts;
  return submit({Collective::broadcast, data, label, {}, source}, {data},
                [this, source, bytes = data.bytes()] { algorithms_.broadcast(bytes, source); });
}

Work Communicator::barrier(std::string_view label) {
  ++stats_.barriers;
  return submit({Collective::barrier, {}, label}, {}, [] {});  // agreeing on it is the barrier
}

void Communicator::leave() {
  submit({Collective::leave, {}, {}}, {}, [] {}).wait();
}

void Communicator::sum_over_ranks(const Array& array) {
  all_reduce(array, ReduceOp::sum, "sharded state").wait();
}

Work Communicator::submit(Signature signature, std::vector<Array> arrays,
                          std::function<void()> move_data) {
  signature.number = ++submitted_;
  // The task holds the arrays too, in case the caller drops the handle.
  Event done = stream_.submit([this, signature, arrays, move_data = std::move(move_data)] {
    running_ = signature;
    agree();
    move_data();
  });
  return Work(std::make_shared<Submitted>(Submitted{std::move(done), std::move(arrays)}));
}

Clock::time_point Communicator::deadline() const {
  // A rank that has finished waits as long as the others work, as a launcher would.
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(
                            running_.kind == Collective::leave ? for_ever : timeout_);
}

void Communicator::agree() {
  std::vector<Signature> posted(size(), running_);
  Exchange exchange(size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    exchange.sends[peer] = bytes_of(running_);
    exchange.receives[peer] = bytes_of(posted[peer]);
  }
  const std::vector<int> absent = transport_->run(exchange, deadline());
  if (absent.empty() && std::ranges::count(posted, running_) == size()) return;

  std::vector<std::optional<Signature>> by_rank(posted.begin(), posted.end());
  for (const int peer : absent) by_rank[peer].reset();
  check(absent.empty(), "{} did not reach a collective within {} s:{}", name_ranks(absent),
        timeout_.count(), describe_ranks(by_rank));
  fail("the ranks disagree about the next collective:{}", describe_ranks(by_rank));
}

void Communicator::exchange_data(Exchange& exchange) {
  for (const Bytes message : exchange.sends) bytes_sent_ += std::ssize(message);
  const std::vector<int> absent = transport_->run(exchange, deadline());
  if (!absent.empty())
    fail("{} stalled for {} s during {}", name_ranks(absent), timeout_.count(), describe(running_));
}

}  // namespace shardgrad::detail
