#include "shardgrad/autograd/ops/random.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/core/random.h"

namespace shardgrad {

using namespace detail;
using kernels::Distribution;

namespace {

Tensor draw(Distribution distribution, double a, double b, const Shape& shape,
            TensorOptions options) {
  Tensor result = empty(shape, options);
  kernels::launch(
      options.device,
      kernels::Random{distribution, a, b, Generator::current().draw(shape), array_of(result)});
  return result;
}

/// Features that tensor parallelism has split get their part of the whole mask.
Tensor draw_kept(const Tensor& x, double probability) {
  const auto [part, parts, features] = Generator::current().split;
  const bool is_part = parts > 1 && x.dim() > 0 && x.size(-1) == features;
  Shape shape = x.shape();
  if (is_part) shape[-1] *= parts;
  const Tensor keep = draw(Distribution::bernoulli, probability, 0, shape,
                           {.dtype = boolean, .device = x.device()});
  return is_part ? keep.slice(-1, part * features, (part + 1) * features).clone() : keep;
}

Tensor scale_kept(const Tensor& x, const Tensor& keep, double scale) {
  const Array out(x.shape(), x.dtype(), x.device());
  kernels::map(kernels::functor::Dropout{}, {array_of(x), array_of(keep), Scalar(scale)}, out);
  return wrap(out);
}

}  // namespace

void manual_seed(std::uint64_t seed) { Generator::current().reseed(seed); }

Tensor rand(const Shape& shape, TensorOptions options) {
  Tensor result = draw(Distribution::uniform, 0, 1, shape, options);
  check_floating("rand", result);
  if (element_size(result.dtype()) == 2) {  // rounding must not reach 1
    result.detach().clamp_({}, result.dtype() == bfloat16 ? 1 - 0x1p-8 : 1 - 0x1p-11);
  }
  return result;
}

Tensor randn(const Shape& shape, TensorOptions options) {
  Tensor result = draw(Distribution::normal, 0, 1, shape, options);
  check_floating("randn", result);
  return result;
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options) {
  const auto from = static_cast<double>(low);
  const auto to = static_cast<double>(high);
  check(low < high && to - from <= 0x1p32 && from > -0x1p53 && to < 0x1p53,
        "randint: needs low < high, at most 2^32 apart and within 2^53 of 0, got {} and {}", low,
        high);
  options.dtype = options.dtype.value_or(int64);
  check_fits("randint", low, *options.dtype);
  check_fits("randint", high - 1, *options.dtype);
  return draw(Distribution::integer, from, to, shape, options);
}

Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement) {
  const NoGrad no_grad;
  check_floating("multinomial", weights);
  check(weights.dim() == 1 || weights.dim() == 2,
        "multinomial: needs one or two dimensions, got {}", weights.shape());
  check(weights.size(-1) > 0, "multinomial: there is nothing to draw from in {}", weights.shape());
  check(num_samples > 0, "multinomial: num_samples must be positive, got {}", num_samples);
  check(all(isfinite(weights) & (weights >= 0)).item<bool>(),
        "multinomial: weights must be finite and not negative");
  const std::int64_t needed = replacement ? 1 : num_samples;
  check(all(sum(weights > 0, -1) >= needed).item<bool>(),
        "multinomial: each row needs at least {} positive weights", needed);

  // A race: with exponential waiting times divided by the weights, each index is first in
  // proportion to its weight. With replacement, every sample is a race of its own.
  const Tensor log_weights = log(weights.to(compute_type(weights.dtype())));
  const auto speeds = [&](const Tensor& logs) {
    const Tensor uniform = rand(logs.shape(), {.device = logs.device()}) * (1 - 0x1p-23) + 0x1p-24;
    return logs - log(-log(uniform));
  };
  if (!replacement) return topk(speeds(log_weights), num_samples).indices;
  const std::int64_t per_round =
      std::max<std::int64_t>((1 << 22) / weights.size(-1), 1);  // bounds memory
  std::vector<Tensor> rounds;
  for (std::int64_t done = 0; done < num_samples; done += per_round) {
    Shape races = weights.shape();
    races.insert(weights.dim() - 1, std::min(per_round, num_samples - done));
    rounds.push_back(argmax(speeds(log_weights.unsqueeze(-2).expand(races)), -1));
  }
  return cat(rounds, -1);
}

Tensor dropout(const Tensor& x, double p, bool training) {
  check(p >= 0 && p <= 1, "dropout: the probability must be between 0 and 1, got {}", p);
  if (!training || p == 0) return x;
  check_floating("dropout", x);
  autograd::Op op("dropout", {x});
  const Tensor keep = draw_kept(x, 1 - p);
  const double scale = p == 1 ? 0 : 1 / (1 - p);
  op.save({keep});
  return op.finish(scale_kept(x, keep, scale), [scale](autograd::Backward& back) {
    back.add_grad(0, scale_kept(back.grad(), back.saved(0), scale));
  });
}

}  // namespace shardgrad
