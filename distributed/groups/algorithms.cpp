#include "shardgrad/distributed/groups/algorithms.h"

#include <algorithm>
#include <array>

#include "shardgrad/kernels/cpu/combine.h"

// The collectives on the host. Start at `all_reduce`, which is a `reduce_scatter` and then an
// all-gather (`share_parts`). `ring_all_reduce` takes the same two steps between neighbours only.
// Each `Exchange` is one round, whose sends and receives all run at once.
namespace shardgrad::detail {
namespace {

/// Large reductions go in rounds, so that what has arrived is still in cache when it is summed.
constexpr std::size_t bytes_per_round = std::size_t{4} << 20U;
/// About what a network carries in the time that one message costs.
constexpr std::size_t small_bytes = 4096;

/// The `count` bytes from `first` on, or as many of them as exist.
Bytes window(Bytes bytes, std::size_t first, std::size_t count) {
  first = std::min(first, bytes.size());
  return bytes.subspan(first, std::min(count, bytes.size() - first));
}

kernels::cpu::Combination combination(dist::ReduceOp op) {
  using enum kernels::cpu::Combination;
  if (op == dist::ReduceOp::sum || op == dist::ReduceOp::avg) return sum;
  return op == dist::ReduceOp::min ? min : max;
}

void reduce_terms(const std::vector<Bytes>& terms, Bytes out, DType dtype, dist::ReduceOp op) {
  kernels::cpu::combine(combination(op), dtype, terms, out,
                        op == dist::ReduceOp::avg ? static_cast<int>(terms.size()) : 1);
}

}  // namespace

void HostAlgorithms::run(const Job& job) {
  const Signature& signature = job.signature;
  switch (signature.kind) {
    case Collective::all_reduce:
      return all_reduce(job.output, signature.dtype, signature.op);
    case Collective::ring_all_reduce:
      return ring_all_reduce(job.output, signature.dtype, signature.op);
    case Collective::all_gather:
      return job.routes.empty() ? all_gather(job.output, job.input) : follow_routes(job);
    case Collective::all_to_all:
      return follow_routes(job);
    case Collective::reduce_scatter:
      return reduce_scatter(job.output, job.input, signature.dtype, signature.op);
    case Collective::broadcast:
    case Collective::send:  // a broadcast in a group of two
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

bool HostAlgorithms::is_small(Bytes own) const {
  return size_ > few_ranks && own.size() <= small_bytes;
}

/// Bruck's algorithm. A rank holds its own values and those of the ranks that follow it. In each
/// round it receives all that the first rank it lacks is holding, which doubles what it holds.
std::vector<Bytes> HostAlgorithms::gather_small(Bytes own) {
  landing_.resize(std::max(landing_.size(), own.size() * size_));
  const auto values = [&](int first, int count) {
    return window(landing_, first * own.size(), count * own.size());
  };
  std::ranges::copy(own, landing_.begin());
  for (int held = 1; held < size_; held *= 2) {
    const int count = std::min(held, size_ - held);
    Exchange exchange{{{neighbour(-held), values(0, count)}},
                      {{neighbour(held), values(held, count)}}};
    run_(exchange);
  }
  std::vector<Bytes> by_rank(size_);
  for (int step = 0; step < size_; ++step) by_rank[neighbour(step)] = values(step, 1);
  return by_rank;
}

void HostAlgorithms::reduce_scatter(Bytes own, Bytes whole, DType dtype, dist::ReduceOp op) {
  const std::size_t element = element_size(dtype);
  if (is_small(whole)) {
    std::vector<Bytes> terms = gather_small(whole);
    for (Bytes& term : terms) term = part(term, rank_, element);
    return reduce_terms(terms, own, dtype, op);
  }
  const std::size_t longest = part(whole, 0, element).size();
  const std::size_t piece =
      std::min(longest, std::max<std::size_t>(bytes_per_round / size_ / 64, 1024) * 64);
  landing_.resize(std::max(landing_.size(), piece * size_));
  for (std::size_t first = 0; first < longest; first += piece) {
    const Bytes out = window(own, first, piece);
    Exchange exchange;
    for (int step = 1; step < size_; ++step) {  // starting from the next rank spreads the load
      exchange.sends.push_back(
          {neighbour(step), window(part(whole, neighbour(step), element), first, piece)});
      exchange.receives.push_back({neighbour(-step), window(landing_, step * piece, out.size())});
    }
    if (!out.empty()) {
      exchange.consume = [&] {
        std::vector<Bytes> terms(size_, window(part(whole, rank_, element), first, piece));
        for (int step = 1; step < size_; ++step)
          terms[neighbour(-step)] = exchange.receives[step - 1].bytes;
        reduce_terms(terms, out, dtype, op);
      };
    }
    run_(exchange);
  }
}

void HostAlgorithms::share_parts(Bytes whole, std::size_t element) {
  Exchange exchange;
  for (int step = 1; step < size_; ++step) {
    exchange.sends.push_back({neighbour(step), part(whole, rank_, element)});
    exchange.receives.push_back({neighbour(-step), part(whole, neighbour(-step), element)});
  }
  run_(exchange);
}

void HostAlgorithms::ring_all_reduce(Bytes data, DType dtype, dist::ReduceOp op) {
  const auto chunk = [&](int steps) { return part(data, neighbour(steps), element_size(dtype)); };
  const auto pass_on = [&](Bytes to_next, Bytes from_previous) {
    Exchange exchange{{{neighbour(1), to_next}}, {{neighbour(-1), from_previous}}};
    run_(exchange);
  };
  landing_.resize(std::max(landing_.size(), part(data, 0, element_size(dtype)).size()));

  // Each chunk goes once round the ring, and every rank adds its own values to it on the way.
  for (int step = 0; step < size_ - 1; ++step) {
    const Bytes own = chunk(-step - 1);
    const Bytes arriving = window(landing_, 0, own.size());
    pass_on(chunk(-step), arriving);
    const bool averages = op == dist::ReduceOp::avg && step == size_ - 2;
    kernels::cpu::combine(combination(op), dtype, std::array{arriving, own}, own,
                          averages ? size_ : 1);
  }
  // Now each rank has one finished chunk, and those go round too.
  for (int step = 0; step < size_ - 1; ++step) pass_on(chunk(1 - step), chunk(-step));
}

void HostAlgorithms::all_reduce(Bytes data, DType dtype, dist::ReduceOp op) {
  if (is_small(data)) return reduce_terms(gather_small(data), data, dtype, op);
  reduce_scatter(part(data, rank_, element_size(dtype)), data, dtype, op);
  share_parts(data, element_size(dtype));
}

void HostAlgorithms::all_gather(Bytes whole, Bytes own) {
  if (is_small(own)) {
    auto next = whole.begin();
    for (const Bytes values : gather_small(own)) next = std::ranges::copy(values, next).out;
    return;
  }
  const Bytes place = part(whole, rank_, 1);
  if (place.data() != own.data()) std::ranges::copy(own, place.begin());
  share_parts(whole, 1);
}

void HostAlgorithms::follow_routes(const Job& job) {
  const Route& own = job.routes[rank_];
  std::ranges::copy(own.sent.in(job.input), own.received.in(job.output).begin());
  Exchange exchange;
  for (int step = 1; step < size_; ++step) {
    const int to = neighbour(step);
    const int from = neighbour(-step);
    exchange.sends.push_back({to, job.routes[to].sent.in(job.input)});
    exchange.receives.push_back({from, job.routes[from].received.in(job.output)});
  }
  run_(exchange);
}

void HostAlgorithms::broadcast(Bytes data, int source) {
  // A binomial tree: the ranks that have the data double in each round.
  const int position = (rank_ - source + size_) % size_;
  for (int holders = 1; holders < size_; holders *= 2) {
    Exchange exchange;
    if (position < holders && position + holders < size_) {
      exchange.sends.push_back({neighbour(holders), data});
    } else if (position >= holders && position < 2 * holders) {
      exchange.receives.push_back({neighbour(-holders), data});
    }
    run_(exchange);
  }
}

}  // namespace shardgrad::detail
