#include "shardgrad/autograd/ops/reductions.h"

#include <cmath>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;

namespace {

/// The shapes involved in reducing a tensor over some dimensions.
struct ReductionPlan {
  ReductionPlan(const char* op, const Tensor& x, const Dims& dims, bool keepdim)
      : ReductionPlan(op, x.shape(), dims, keepdim) {}
  ReductionPlan(const char* op, const Shape& shape, const Dims& dims, bool keepdim)
      : input(shape), kept(input) {
    std::array<bool, Shape::max_dims> listed{};
    for (const std::int64_t dim : distinct_dims(op, dims, shape.size())) listed.at(dim) = true;
    Shape reduced;
    for (std::int64_t dim = 0; dim < shape.size(); ++dim) {
      const bool goes = dims.empty() || listed.at(dim);
      (goes ? reduced : order).push_back(dim);
      if (goes) count *= std::exchange(kept[dim], 1);
      if (!goes || keepdim) result.push_back(kept[dim]);
      places.push_back(goes ? -1 : result.size() - 1);
    }
    for (const std::int64_t dim : reduced) order.push_back(dim);
  }

  Tensor finish(const Tensor& value, DType dtype) const {
    return as_result(value.view(result)).to(dtype);
  }

  /// What becomes of each dimension, for split/rules.h.
  Shape fates(std::int64_t of_reduced) const {
    Shape all;
    for (const std::int64_t place : places)
      all.push_back(place < 0 ? of_reduced : place - result.size());
    return all;
  }

  Shape input;
  Shape places;  // of each dimension in the result, or -1
  Shape kept;    // with 1 for each reduced dimension
  Shape result;
  Shape order;  // the dimensions, reduced ones last
  std::int64_t count = 1;
};

Tensor in_compute_type(const char* op, const Tensor& x) {
  check_floating(op, x);
  return x.to(compute_type(x.dtype()));
}

/// A reduction other than a sum, of a tensor with a tag.
Tensor reduce_parts(const char* op, const Tensor& x, const ReductionPlan& plan,
                    const split::Unary& reduce) {
  const split::Local own(op, {{x, plan.fates(split::mixed)}});
  Tensor result = own.result(reduce(own[0]));
  const Tag* tag = split::of(x);
  const bool combined = tag != nullptr && !tag->of_positions() && own.deciding() == nullptr;
  if (!combined || x.size(tag->dim) == 0) return result;
  return split::with_term(result, tag->group, reduce(split::untagged(x)));
}

Tensor add_up(const char* name, const Tensor& x, const Dims& dims, bool keepdim, DType dtype,
              bool average);

Tensor add_up_parts(const char* name, const Tensor& x, const Dims& dims, bool keepdim, DType dtype,
                    bool average) {
  const ReductionPlan plan(name, x, dims, keepdim);
  const Shape fates = plan.fates(split::summed);
  const Tag* tag = split::of(x);
  if (tag == nullptr || fates[tag->dim] != split::summed)
    return split::moved(name, x, fates, [&](const Tensor& own) {
      return add_up(name, own, dims, keepdim, dtype, average);
    });
  if (tag->of_positions()) {
    const Tensor own = add_up(name, split::untagged(x), tag->dim, true, compute_type(dtype), false);
    const Tensor total = split::add_terms(own, tag->group, split::Sum::final);
    return add_up(name, average ? total / tag->cut.size() : total, dims, keepdim, dtype, average);
  }
  const Tensor term = add_up(name, split::untagged(x), dims, keepdim, compute_type(dtype), false);
  const Tensor total = split::add_terms(term, tag->group, split::Sum::final);
  if (!average) return split::with_term(total, tag->group, term).to(dtype);
  const std::int64_t count = ReductionPlan(name, split::whole_shape(x), dims, keepdim).count;
  return split::with_term(total / count, tag->group, term / plan.count).to(dtype);
}

Tensor add_up(const char* name, const Tensor& x, const Dims& dims, bool keepdim, DType dtype,
              bool average) {
  if (tagged(x)) return add_up_parts(name, x, dims, keepdim, dtype, average);
  const ReductionPlan plan(name, x, dims, keepdim);
  const std::int64_t divisor = average ? plan.count : 1;
  PureOp op(name, {x});
  const Array total(plan.kept, compute_type(dtype), x.device());
  kernels::sum_into(array_of(x), {total});
  if (divisor != 1) wrap(total).div_(divisor);
  return op.finish(
      wrap(kernels::cast(total, dtype).view(plan.result)),
      [=, kept = plan.kept, input = plan.input](Backward& back) {
        back.add_grad(
            0, (divisor == 1 ? back.grad() : back.grad() / divisor).reshape(kept).expand(input));
      });
}

/// For each element of the result, the indices of the k largest or smallest among the elements that
/// it reduces: [rows, k].
Tensor places_of_best(const char* op, const Tensor& x, const ReductionPlan& plan, std::int64_t k,
                      bool largest, bool nan_wins) {
  check(k >= 0 && k <= plan.count, "{}: cannot take {} of {} elements, in shape {}", op, k,
        plan.count, x.shape());
  const std::int64_t rows = plan.kept.numel();
  const Array places({rows, k}, int64, x.device());
  kernels::launch(
      x.device(),
      kernels::TopK{kernels::contiguous(array_of(x).permute(plan.order)).view({rows, plan.count}),
                    places, largest, nan_wins});
  return wrap(places);
}

Tensor arg_extreme(const char* op, const Tensor& x, std::optional<std::int64_t> dim, bool keepdim,
                   bool largest) {
  const ReductionPlan plan(op, x, dim ? Dims(*dim) : Dims(), keepdim);
  if (tagged(x))
    return reduce_parts(op, x, plan, [&](const Tensor& own) {
      return arg_extreme(op, own, dim, keepdim, largest);
    });
  return wrap(array_of(places_of_best(op, x, plan, 1, largest, true)).view(plan.result));
}

ValuesAndIndices extreme_along(const char* op, const Tensor& x, std::int64_t dim, bool keepdim,
                               bool largest) {
  const ReductionPlan plan(op, x, dim, keepdim);
  if (tagged(x)) {
    const auto values = [&](const Tensor& own) {
      return extreme_along(op, own, dim, keepdim, largest).values;
    };
    return {reduce_parts(op, x, plan, values), arg_extreme(op, x, dim, keepdim, largest)};
  }
  const Tensor places = arg_extreme(op, x, dim, true, largest);
  return {plan.finish(gather(x, dim, places), x.dtype()), plan.finish(places.clone(), int64)};
}

Tensor extreme(const char* name, const Tensor& x, const Dims& dims, bool keepdim, bool largest) {
  const ReductionPlan plan(name, x, dims, keepdim);
  if (tagged(x))
    return reduce_parts(name, x, plan, [&](const Tensor& own) {
      return extreme(name, own, dims, keepdim, largest);
    });
  PureOp op(name, {x});
  const Tensor rows = x.permute(plan.order).reshape({plan.kept.numel(), plan.count});
  const Array best = array_of(gather(rows, 1, places_of_best(name, x, plan, 1, largest, true)));
  op.save({x, wrap(best.view(plan.kept))});
  return op.finish(wrap(best.view(plan.result)), [dims, kept = plan.kept](Backward& back) {
    const Tensor winners = (back.saved(0) == back.saved(1)) | isnan(back.saved(0));
    back.add_grad(0, where(winners, back.grad().reshape(kept) / sum(winners, dims, true), 0));
  });
}

ValuesAndIndices in_order(const char* op, const Tensor& x, std::int64_t dim, bool descending) {
  dim = wrap_dim_of(op, dim, x);
  return topk(x, x.dim() == 0 ? 1 : split::whole_shape(x)[dim], dim, descending);
}

/// What to divide numbers up to `peak` by, so that their powers neither overflow nor vanish.
Tensor safe_unit(const Tensor& peak, double power) {
  const Tensor is_extreme = abs(log(peak)) * std::max(power, 1.0) > 40;
  return where(is_extreme & isfinite(peak) & (peak > 0), peak, 1);
}

}  // namespace

Tensor Tensor::sum(const Dims& dims, bool keepdim) const {
  return shardgrad::sum(*this, dims, keepdim);
}
Tensor Tensor::mean(const Dims& dims, bool keepdim) const {
  return shardgrad::mean(*this, dims, keepdim);
}

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  return add_up("sum", x, dims, keepdim, is_floating_point(x.dtype()) ? widened(x) : int64, false);
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  check_floating("mean", x);
  return add_up("mean", x, dims, keepdim, x.dtype(), true);
}

Tensor var(const Tensor& x, const Dims& dims, VarOptions options) {
  const ReductionPlan plan("var", x, dims, options.keepdim);
  if (tagged(x))
    return reduce_parts("var", x, plan, [&](const Tensor& own) { return var(own, dims, options); });
  const Tensor wide = in_compute_type("var", x);
  const Tensor squares = sum(pow(wide - mean(wide, dims, true), 2), dims, options.keepdim);
  return (squares / std::max<std::int64_t>(plan.count - options.correction, 0)).to(x.dtype());
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  const ReductionPlan plan("logsumexp", x, dims, keepdim);
  if (tagged(x))
    return reduce_parts("logsumexp", x, plan,
                        [&](const Tensor& own) { return logsumexp(own, dims, keepdim); });
  const Tensor real = is_floating_point(x.dtype()) ? x : x.to(float32);
  const Tensor wide = in_compute_type("logsumexp", real);
  if (plan.count == 0) return log(sum(real, dims, keepdim));
  const Tensor peak = amax(wide.detach(), dims, true);
  const Tensor shift = where(isfinite(peak), peak, 0);
  return plan.finish(log(sum(exp(wide - shift), dims, true)) + shift, widened(real));
}

Tensor norm(const Tensor& x, double p, const Dims& dims, bool keepdim) {
  check(p > 0, "norm: p must be positive, got {}", p);
  const ReductionPlan plan("norm", x, dims, keepdim);
  if (tagged(x))
    return reduce_parts("norm", x, plan,
                        [&](const Tensor& own) { return norm(own, p, dims, keepdim); });
  const Tensor wide = in_compute_type("norm", x);
  if (std::isinf(p)) return extreme("norm", abs(wide), dims, keepdim, true).to(widened(x));
  PureOp op("norm", {wide});
  const Tensor sizes = abs(wide);
  const Tensor unit =
      plan.count == 0 ? ones_like(sum(sizes, dims, true)) : safe_unit(amax(sizes, dims, true), p);
  const Tensor length = unit * pow(sum(pow(sizes / unit, p), dims, true), 1 / p);
  op.save({wide, length});
  const Tensor result = op.finish(length, [p](Backward& back) {
    const Tensor& at = back.saved(0);
    back.add_grad(0,
                  where(at == 0, 0, back.grad() * sign(at) * pow(abs(at) / back.saved(1), p - 1)));
  });
  return plan.finish(result, widened(x));
}

Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return add_up("any", x != 0, dims, keepdim, int64, false) > 0;
}

Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return add_up("all", x == 0, dims, keepdim, int64, false) == 0;
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme("amax", x, dims, keepdim, true);
}
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme("amin", x, dims, keepdim, false);
}
Tensor max(const Tensor& x) { return extreme("max", x, {}, false, true); }
Tensor min(const Tensor& x) { return extreme("min", x, {}, false, false); }
ValuesAndIndices max(const Tensor& x, std::int64_t dim, bool keepdim) {
  return extreme_along("max", x, dim, keepdim, true);
}
ValuesAndIndices min(const Tensor& x, std::int64_t dim, bool keepdim) {
  return extreme_along("min", x, dim, keepdim, false);
}
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim, bool keepdim) {
  return arg_extreme("argmax", x, dim, keepdim, true);
}
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim, bool keepdim) {
  return arg_extreme("argmin", x, dim, keepdim, false);
}

ValuesAndIndices topk(const Tensor& x, std::int64_t k, std::int64_t dim, bool largest) {
  dim = wrap_dim_of("topk", dim, x);
  if (tagged(x)) {
    const split::Local own("topk", {{x, split::kept_except(x, dim, dim + 1, split::mixed)}});
    const auto [values, indices] = topk(own[0], k, dim, largest);
    return {own.result(values), own.result(indices)};
  }
  check(x.dim() > 0 || k == 1, "topk: k must be 1 for a scalar, got {}", k);
  const Tensor along = x.dim() == 0 ? x.unsqueeze(0) : x.transpose(dim, -1);
  Shape shape = along.shape();
  shape[-1] = k;
  Tensor places =
      places_of_best("topk", along, ReductionPlan("topk", along, -1, true), k, largest, false)
          .view(shape);
  places = x.dim() == 0 ? places.view({}) : places.transpose(dim, -1);
  return {gather(x, dim, places), places.clone()};
}

ValuesAndIndices ops::sort(const Tensor& x, std::int64_t dim, bool descending) {
  return in_order("sort", x, dim, descending);
}

Tensor ops::argsort(const Tensor& x, std::int64_t dim, bool descending) {
  const NoGrad no_grad;
  return in_order("argsort", x, dim, descending).indices;
}

}  // namespace shardgrad
