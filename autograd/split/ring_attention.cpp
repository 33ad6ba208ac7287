#include "shardgrad/autograd/split/ring_attention.h"

#include <limits>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"

namespace shardgrad::detail::split {
namespace {

using kernels::AttentionProblem;
using Stretch = Cut::Stretch;

/// Consecutive queries and consecutive keys: one call of the kernel.
struct ScoreBlock {
  Stretch queries;
  Stretch keys;
  bool causal;  // then both begin at the same position
};

Stretch without_first(const Stretch& stretch, std::int64_t count) {
  return {stretch.rank, stretch.first + count, stretch.own_first + count, stretch.length - count};
}

/// Those of this rank's queries with the keys of `owner`, as far as the causal mask leaves any.
std::vector<ScoreBlock> blocks_with(const Ring& ring, int owner, bool causal) {
  std::vector<ScoreBlock> blocks;
  const std::vector<Stretch> all_keys = ring.keys.stretches();
  for (const Stretch& queries : ring.queries.stretches()) {
    if (queries.rank != ring.group->rank()) continue;
    for (const Stretch& keys : all_keys) {
      if (keys.rank != owner) continue;
      Stretch earlier = keys;  // than the first query, so that every query sees them
      if (causal)
        earlier.length = std::clamp<std::int64_t>(queries.first - keys.first, 0, keys.length);
      if (earlier.length > 0) blocks.push_back({queries, earlier, false});
      const Stretch later = without_first(keys, earlier.length);
      if (later.length > 0 && later.first < queries.first + queries.length)
        blocks.push_back({without_first(queries, later.first - queries.first), later, true});
    }
  }
  return blocks;
}

Array positions_in(const Array& heads, const Stretch& stretch) {
  return heads.narrow(2, stretch.own_first, stretch.length);
}

/// With the positions before the heads in memory, as the kernels like it.
Array heads_like(const Array& like, DType dtype) {
  return Array({like.size(0), like.size(2), like.size(1), like.size(3)}, dtype, like.device())
      .transpose(1, 2);
}

/// One rank's keys and values, or their gradients, in one array that can travel.
class Parcel {
 public:
  Parcel(const Ring& ring, const AttentionProblem& problem, DType dtype)
      : depth_(problem.key.size(3)),
        all_({problem.key.size(0), ring.keys.largest_part(ring.group->size()), problem.key.size(1),
              depth_ + problem.value.size(3)},
             dtype, problem.key.device()) {}

  const Array& all() const { return all_; }
  Array keys(const Stretch& stretch) const { return heads(stretch).narrow(3, 0, depth_); }
  Array values(const Stretch& stretch) const {
    return heads(stretch).narrow(3, depth_, all_.size(3) - depth_);
  }

  /// Starts to send the contents on. After `wait`, it has those of the rank before.
  void pass_on(const Ring& ring, std::string_view label) {
    next_ = Array(all_.shape(), all_.dtype(), all_.device());
    arrive_ = ring.group->pass_to_next(all_, next_, label);
  }
  void wait() {
    if (!arrive_) return;
    std::exchange(arrive_, nullptr)();
    all_ = std::exchange(next_, {});
  }

 private:
  Array heads(const Stretch& stretch) const { return positions_in(all_.transpose(1, 2), stretch); }

  std::int64_t depth_;
  Array all_;
  Array next_;
  std::function<void()> arrive_;
};

Stretch all_own(const Array& heads) { return {0, 0, 0, heads.size(2)}; }

/// The kernel's arguments for one block, with memory for its statistics.
class BlockProblem {
 public:
  BlockProblem(const AttentionProblem& all, const Parcel& parcel, const ScoreBlock& block,
               Array out, const ChooseCudnn& choose)
      : query_(positions_in(all.query, block.queries)),
        key_(parcel.keys(block.keys)),
        value_(parcel.values(block.keys)),
        out_(std::move(out)),
        stats_(positions_in(all.stats, block.queries).shape(), all.stats.dtype(), out_.device()),
        problem_{query_, key_,      value_,       mask_,       out_,
                 stats_, all.scale, block.causal, all.dropout, all.random} {
    if (all.mask.defined()) {
      mask_ = all.mask.narrow(2, block.queries.first, block.queries.length)
                  .narrow(3, block.keys.first, block.keys.length);
    }
    problem_.random.first.offset = all.random.at(0, 0, block.queries.first, block.keys.first);
    problem_.with_cudnn = choose(problem_);
  }
  BlockProblem(const BlockProblem&) = delete;
  BlockProblem& operator=(const BlockProblem&) = delete;

  const AttentionProblem& problem() const { return problem_; }

  /// Each query's highest score, and the sum of the exponentials of its scores less that.
  std::pair<Tensor, Tensor> peaks_and_sums() const {
    if (problem_.with_cudnn) return {wrap(log_sums()), ones_like(wrap(log_sums()))};
    const Tensor inverse = wrap(stats_.narrow(3, 1, 1));
    return {wrap(stats_.narrow(3, 0, 1)), where(inverse == 0, 0, 1 / inverse)};
  }
  /// Gives backward the statistics of all the keys, so that its probabilities are the whole's.
  void set_stats(const Array& stats) const {
    if (!problem_.with_cudnn) return kernels::copy(stats, stats_);
    kernels::copy(array_of(wrap(stats.narrow(3, 0, 1)) - log(wrap(stats.narrow(3, 1, 1)))),
                  log_sums());
  }

 private:
  /// cuDNN's one number for each query, in the first half of the array.
  Array log_sums() const {
    const Shape shape{stats_.size(0), stats_.size(1), stats_.size(2), 1};
    return stats_.flat().narrow(0, 0, shape.numel()).view(shape);
  }

  Array query_, key_, value_, mask_, out_, stats_;
  AttentionProblem problem_;
};

/// Calls `each_block(keys and values, block)` for all of this rank's blocks, and `after_owner` when
/// it is through with one rank's keys.
void go_round(const Ring& ring, const AttentionProblem& problem,
              const std::function<void(const Parcel&, const ScoreBlock&)>& each_block,
              const std::function<void()>& after_owner) {
  const int ranks = ring.group->size();
  Parcel parcel(ring, problem, problem.key.dtype());
  kernels::copy(problem.key, parcel.keys(all_own(problem.key)));
  kernels::copy(problem.value, parcel.values(all_own(problem.key)));
  for (int step = 0; step < ranks; ++step) {
    if (step + 1 < ranks) parcel.pass_on(ring, "attention's keys and values");
    const int owner = (ring.group->rank() + ranks - step) % ranks;
    for (const ScoreBlock& block : blocks_with(ring, owner, problem.causal))
      each_block(parcel, block);
    parcel.wait();
    after_owner();
  }
}

}  // namespace

void attend_in_ring(const Ring& ring, const kernels::Attention& kernel, const ChooseCudnn& choose) {
  const AttentionProblem& all = kernel.problem;
  const DType wide = all.stats.dtype();
  const Device device = all.out.device();
  const Array peaks = all.stats.narrow(3, 0, 1);
  const Array sums = all.stats.narrow(3, 1, 1);
  const Array totals = all.out.dtype() == wide ? all.out : heads_like(all.out, wide);
  // The first peak is finite, so that a query that sees no key gives 0 and not NaN.
  kernels::fill(peaks, wide == float64 ? std::numeric_limits<double>::lowest()
                                       : std::numeric_limits<float>::lowest());
  kernels::fill(sums, 0);
  kernels::fill(totals, 0);

  const auto add_block = [&](const Parcel& parcel, const ScoreBlock& block) {
    using namespace kernels::functor;
    const Array total = positions_in(totals, block.queries);
    const BlockProblem part(all, parcel, block, heads_like(total, all.out.dtype()), choose);
    kernels::launch(device, kernels::Attention{part.problem()});

    const auto [new_peak, new_sum] = part.peaks_and_sums();
    const Tensor peak = wrap(positions_in(peaks, block.queries));
    const Tensor sum = wrap(positions_in(sums, block.queries));
    const Tensor highest = maximum(peak, new_peak);
    const Tensor decay = exp(peak - highest);
    const Tensor weight = new_sum * exp(new_peak - highest);
    kernels::map(Mul{}, {total, array_of(decay)}, total);
    kernels::map(AddProduct{}, {total, part.problem().out, array_of(weight)}, total);
    kernels::copy(array_of(sum * decay + weight), array_of(sum));
    kernels::copy(array_of(highest), array_of(peak));
  };
  go_round(ring, all, add_block, [] {});

  kernels::copy(array_of(where(wrap(sums) == 0, 0, 1 / wrap(sums))), sums);
  kernels::map(kernels::functor::Mul{}, {totals, sums}, all.out);
}

// The gradients of a rank's keys and values follow those round the ring, one step behind. Every
// rank adds its terms, and one more step brings them home.
void attend_in_ring(const Ring& ring, const kernels::AttentionBackward& kernel,
                    const ChooseCudnn& choose) {
  const AttentionProblem& all = kernel.problem;
  const DType wide = all.stats.dtype();
  const bool is_wide = kernel.query_grad.dtype() == wide;
  const Array query_grad = is_wide ? kernel.query_grad : heads_like(all.query, wide);
  Parcel grads(ring, all, wide);
  kernels::fill(query_grad, 0);
  kernels::fill(grads.all(), 0);

  const auto add_block = [&](const Parcel& parcel, const ScoreBlock& block) {
    const BlockProblem part(all, parcel, block, positions_in(all.out, block.queries), choose);
    part.set_stats(positions_in(all.stats, block.queries));
    const auto like = [](const Array& x) { return heads_like(x, x.dtype()); };
    const AttentionProblem& problem = part.problem();
    const std::array terms{like(problem.query), like(problem.key), like(problem.value)};
    kernels::launch(all.out.device(),
                    kernels::AttentionBackward{problem, positions_in(kernel.grad, block.queries),
                                               terms[0], terms[1], terms[2]});
    kernels::write(terms[0], {positions_in(query_grad, block.queries), true});
    grads.wait();
    kernels::write(terms[1], {grads.keys(block.keys), true});
    kernels::write(terms[2], {grads.values(block.keys), true});
  };
  go_round(ring, all, add_block, [&] {
    grads.wait();
    grads.pass_on(ring, "the gradients of attention's keys and values");
  });

  if (!is_wide) kernels::copy(query_grad, kernel.query_grad);
  grads.wait();
  kernels::copy(grads.keys(all_own(all.key)), kernel.key_grad);
  kernels::copy(grads.values(all_own(all.key)), kernel.value_grad);
}

}  // namespace shardgrad::detail::split
