#include "shardgrad/autograd/ops/rotary.h"

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;

/// The result is laid out as [batch, positions, heads, features], as projections are.
static Array turned(const Array& x, const Array& cosines, const Array& sines, bool backwards) {
  const std::int64_t heads = x.dim() > 2 ? x.size(-3) : 1;
  const std::int64_t batch =
      Shape(x.shape().begin(), x.shape().end() - std::min<std::int64_t>(x.dim(), 3)).numel();
  const Array by_position =
      kernels::reshape(x, {batch, heads, x.size(-2), x.size(-1)}).transpose(1, 2);
  const Array out(by_position.shape(), x.dtype(), x.device());
  if (out.numel() > 0) {
    kernels::launch(
        x.device(),
        kernels::Rotate{x.stride(-1) == 1 ? by_position : kernels::contiguous(by_position), cosines,
                        sines, out, backwards});
  }
  return kernels::reshape(out.transpose(1, 2), x.shape());
}

Tensor ops::rotary_embedding(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  constexpr const char* name = "rotary_embedding";
  for (const Tensor& input : {x, cosines, sines}) check_floating(name, input);
  const Shape whole = split::whole_shape(x);
  check(x.dim() >= 2 && whole[-1] % 2 == 0 &&
            split::whole_shape(cosines) == Shape{whole[-2], whole[-1] / 2} &&
            split::whole_shape(sines) == split::whole_shape(cosines),
        "{}: expected [..., positions, 2n] and twice [positions, n], got {}, {} and {}", name,
        whole, cosines.shape(), sines.shape());
  if (tagged(x, cosines, sines)) {
    const auto features_mixed = [](const Tensor& input) -> split::Input {
      return {input, split::kept_except(input, input.dim() - 1, input.dim(), split::mixed)};
    };
    const split::Local own(name,
                           {features_mixed(x), features_mixed(cosines), features_mixed(sines)});
    return own.result(rotary_embedding(own[0], own[1], own[2]));
  }
  const DType wide = compute_type(x.dtype());
  if (is_grad_enabled() && (cosines.requires_grad() || sines.requires_grad())) {
    const Tensor first = x.slice(-1, 0, cosines.size(1)).to(wide);
    const Tensor second = x.slice(-1, cosines.size(1)).to(wide);
    return cat({first * cosines - second * sines, second * cosines + first * sines}, -1)
        .to(x.dtype());
  }

  PureOp op(name, {x, cosines, sines});
  const Array cos = kernels::contiguous(kernels::cast(array_of(cosines), wide));
  const Array sin = kernels::contiguous(kernels::cast(array_of(sines), wide));
  op.save({wrap(cos), wrap(sin)});
  return op.finish(wrap(turned(array_of(x), cos, sin, false)), [](autograd::Backward& back) {
    back.add_grad(0, wrap(turned(array_of(back.grad()), array_of(back.saved(0)),
                                 array_of(back.saved(1)), true)));
  });
}

}  // namespace shardgrad
