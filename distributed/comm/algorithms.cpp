#include "shardgrad/distributed/comm/algorithms.h"

#include <algorithm>

#include "shardgrad/kernels/cpu/combine.h"

namespace shardgrad::detail {
namespace {

/// Large reductions go in rounds, so that what has arrived is still in cache when it is summed.
constexpr std::size_t bytes_per_round = std::size_t{4} << 20U;

Bytes window(Bytes bytes, std::size_t first, std::size_t count) {
  first = std::min(first, bytes.size());
  return bytes.subspan(first, std::min(count, bytes.size() - first));
}

kernels::cpu::Combination combination(dist::ReduceOp op) {
  using enum kernels::cpu::Combination;
  if (op == dist::ReduceOp::sum) return sum;
  if (op == dist::ReduceOp::avg) return mean;
  return op == dist::ReduceOp::min ? min : max;
}

}  // namespace

void HostAlgorithms::run(const Job& job) {
  const Signature& signature = job.signature;
  switch (signature.kind) {
    case Collective::all_reduce:
      return all_reduce(job.output, signature.dtype, signature.op);
    case Collective::all_gather:
      return all_gather(job.output, job.input);
    case Collective::reduce_scatter:
      return reduce_scatter(job.output, job.input, signature.dtype, signature.op);
    case Collective::broadcast:
      return broadcast(job.output, signature.source);
    case Collective::barrier:
    case Collective::leave:
      return;  // agreeing on them is all there is to do
  }
}

Bytes HostAlgorithms::part(Bytes whole, int rank, std::size_t element) const {
  const std::size_t longest = (whole.size() / element + size_ - 1) / size_ * element;
  return window(whole, rank * longest, longest);
}

void HostAlgorithms::reduce_scatter(Bytes own, Bytes whole, DType dtype, dist::ReduceOp op) {
  const std::size_t element = element_size(dtype);
  const std::size_t longest = part(whole, 0, element).size();
  const std::size_t piece =
      std::min(longest, std::max<std::size_t>(bytes_per_round / size_ / 64, 1024) * 64);
  landing_.resize(std::max(landing_.size(), piece * size_));
  for (std::size_t first = 0; first < longest; first += piece) {
    const Bytes out = window(own, first, piece);
    Exchange exchange(size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      exchange.sends[peer] = window(part(whole, peer, element), first, piece);
      exchange.receives[peer] = window(landing_, peer * piece, out.size());
    }
    exchange.consume = [&] {
      std::vector<Bytes> terms = exchange.receives;
      terms[rank_] = window(part(whole, rank_, element), first, piece);
      kernels::cpu::combine(combination(op), dtype, terms, out);
    };
    run_(exchange);
  }
}

void HostAlgorithms::share_parts(Bytes whole, std::size_t element) {
  Exchange exchange(size_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    exchange.sends[peer] = part(whole, rank_, element);
    exchange.receives[peer] = part(whole, peer, element);
  }
  run_(exchange);
}

void HostAlgorithms::all_reduce(Bytes data, DType dtype, dist::ReduceOp op) {
  if (size_ == 1) return;
  reduce_scatter(part(data, rank_, element_size(dtype)), data, dtype, op);
  share_parts(data, element_size(dtype));
}

void HostAlgorithms::all_gather(Bytes whole, Bytes own) {
  const Bytes place = part(whole, rank_, 1);
  if (place.data() != own.data()) std::ranges::copy(own, place.begin());
  share_parts(whole, 1);
}

void HostAlgorithms::broadcast(Bytes data, int source) {
  // A binomial tree: the ranks that have the data double in each round.
  const int position = (rank_ - source + size_) % size_;
  for (int holders = 1; holders < size_; holders *= 2) {
    Exchange exchange(size_);
    if (position < holders && position + holders < size_) {
      exchange.sends[(rank_ + holders) % size_] = data;
    } else if (position >= holders && position < 2 * holders) {
      exchange.receives[(rank_ - holders + size_) % size_] = data;
    }
    run_(exchange);
  }
}

}  // namespace shardgrad::detail
