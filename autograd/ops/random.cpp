#include "shardgrad/autograd/ops/random.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"
#include "shardgrad/core/random.h"

namespace shardgrad {

using namespace detail;
using kernels::Distribution;

namespace {

Tensor draw(Distribution distribution, double a, double b, const Shape& shape,
            TensorOptions options, const Tensor& meets = {}) {
  Tensor result = empty(shape, options);
  RandomKey numbers = numbers_for(shape, meets);
  const std::int64_t runs = std::max<std::int64_t>(numbers.padded_samples, 1);
  const Array rows = array_of(result).view({runs, shape.numel() / runs});
  for (std::int64_t run = 0; run < runs; ++run, numbers.offset += RandomKey::sample_spacing)
    kernels::launch(options.device,
                    kernels::Random{distribution, a, b, numbers, rows.select(0, run)});
  impl_of(result).source = Source::drawn;
  return result;
}

/// A split tensor gets its part of the numbers that the whole would get.
Tensor part_for(const Tensor& x, Tensor whole) {
  if (!is_split(x)) return whole;
  const std::shared_ptr<const Tag> splits = split::splits_of(x);
  for (const Tag* tag = splits.get(); tag != nullptr; tag = tag->inner.get())
    whole = split::own_places(whole, tag->dim, *tag);
  return split::with_tag(whole.clone(), splits);
}

Tensor draw_reals(const char* op, Distribution distribution, const Shape& shape,
                  TensorOptions options, const Tensor& meets = {}) {
  Tensor result = draw(distribution, 0, 1, shape, options, meets);
  check_floating(op, result);
  if (distribution == Distribution::uniform && element_size(result.dtype()) == 2)
    result.detach().clamp_({}, result.dtype() == bfloat16 ? 1 - 0x1p-8 : 1 - 0x1p-11);  // below 1
  return result;
}

Tensor draw_like(const char* op, Distribution distribution, const Tensor& x) {
  return part_for(x, draw_reals(op, distribution, split::whole_shape(x),
                                {.dtype = x.dtype(), .device = x.device()}, x));
}

Tensor scale_kept(const Tensor& x, const Tensor& keep, double scale) {
  const Array out(x.shape(), x.dtype(), x.device());
  kernels::map(kernels::functor::Dropout{}, {array_of(x), array_of(keep), Scalar(scale)}, out);
  return wrap(out);
}

Tensor apply_dropout(const Tensor& x, const Tensor& keep, double scale) {
  if (tagged(x))
    return split::elementwise("dropout", x, [&](const Tensor& own) {
      return apply_dropout(own, split::untagged(keep), scale);
    });
  PureOp op("dropout", {x});
  op.save({keep});
  return op.finish(scale_kept(x, keep, scale), [scale](autograd::Backward& back) {
    back.add_grad(0, scale_kept(back.grad(), back.saved(0), scale));
  });
}

}  // namespace

RandomKey detail::numbers_for(const Shape& shape, const Tensor& meets) {
  if (!meets.defined()) return Generator::current().draw(shape);
  // This counts as using the tensor. Once a pipeline stage has used its input, its random numbers
  // continue from those of the stage before.
  held_array(meets);
  const Source source = source_of(impl_of(meets));
  if (source != Source::samples && source != Source::parameters)
    return Generator::current().draw(shape);
  return Generator::current().draw(shape, source == Source::samples);
}

void manual_seed(std::uint64_t seed) { Generator::current().reseed(seed); }

Tensor rand(const Shape& shape, TensorOptions options) {
  return draw_reals("rand", Distribution::uniform, shape, options);
}
Tensor randn(const Shape& shape, TensorOptions options) {
  return draw_reals("randn", Distribution::normal, shape, options);
}
Tensor ops::rand_like(const Tensor& x) { return draw_like("rand_like", Distribution::uniform, x); }
Tensor ops::randn_like(const Tensor& x) { return draw_like("randn_like", Distribution::normal, x); }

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

Tensor ops::randperm(std::int64_t n, TensorOptions options) {
  check(n >= 0, "randperm: n cannot be negative, got {}", n);
  const DType dtype = options.dtype.value_or(int64);
  // Inside a batch all ranks get the same order. Only a dataset that is fetching a sample gets an
  // order for that sample.
  Generator& generator = Generator::current();
  const RandomKey numbers = generator.draw({2, n}, generator.batch.fetching);
  // It sorts random keys. Equal keys would keep their order, so each is made of two numbers.
  const Tensor halves = empty({2, n}, {.dtype = int64, .device = options.device});
  kernels::launch(options.device,
                  kernels::Random{Distribution::integer, 0, 0x1p31, numbers, array_of(halves)});
  const Tensor order = argsort(halves[0] * (std::int64_t{1} << 31) + halves[1]);
  Tensor result = order.to(dtype);
  check(dtype == int64 || all(result.to(int64) == order).item<bool>(),
        "randperm: {} cannot hold every number below {}", dtype, n);
  return result.requires_grad_(options.requires_grad);
}

Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement) {
  if (tagged(weights))
    return multinomial(split::untagged(make_whole(weights)), num_samples, replacement);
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
  const Tensor keep = part_for(x, draw(Distribution::bernoulli, 1 - p, 0, split::whole_shape(x),
                                       {.dtype = boolean, .device = x.device()}, x));
  const double scale = p == 1 ? 0 : 1 / (1 - p);
  Tensor result = apply_dropout(x, keep, scale);
  // Dropout of a constant, such as ones, is how programs draw a mask.
  if (!tagged(x) && source_of(impl_of(x)) == Source::unknown)
    impl_of(result).source = Source::drawn;
  return result;
}

}  // namespace shardgrad
