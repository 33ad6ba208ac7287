#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
namespace functor = kernels::functor;

namespace {

/// Checks that `self` may be overwritten using `other`, and says whether to record a history.
bool check_write(const char* op, const Tensor& self, const Tensor& other) {
  const TensorImpl& impl = impl_of(self);
  check(!impl.shard,
        "{}: cannot write to the whole of a sharded parameter; use local() or nn::init", op);
  check(!impl.array.repeats_elements(),
        "{}: cannot write to an expanded tensor, whose elements overlap", op);
  check(!(impl.base ? *impl.base : impl).stands_for_view,
        "{}: cannot write through a view that had to gather split positions; write to a slice "
        "without a step, or "
        "to make_whole(x)",
        op);
  if (other.defined() && !tagged(self, other)) {
    check(broadcasts_to(other.shape(), self.shape()), "{}: shape {} does not broadcast to {}", op,
          other.shape(), self.shape());
  }
  if (!is_grad_enabled()) return false;
  const bool recorded =
      self.requires_grad() || (other.requires_grad() && is_floating_point(self.dtype()));
  check(!impl.base || !(recorded || impl.base->requires_grad),
        "{}: cannot write in place to a view that needs a gradient; clone it, or use NoGrad", op);
  check(!self.requires_grad() || !self.is_leaf(),
        "{}: cannot write in place to a leaf that needs a gradient; use NoGrad", op);
  return recorded;
}

/// `other`, or a copy of it if writing to `self` could change it while it is still needed.
Operand apart_from(const Tensor& self, const Operand& other) {
  if (other.scalar()) return other;
  const Array& source = held_array(other.tensor());
  const bool overlaps = &source.storage() == &held_array(self).storage();
  return overlaps && (is_grad_enabled() || !source.same_view(held_array(self)))
             ? other.tensor().clone()
             : other;
}

/// `result`, gathered or cut so that it has this rank's values for `self`. If `self` is not split
/// but has the shape of a part of `result`, `result` stays split, and `self` will take its tag.
Tensor fitted(const char* op, const Tensor& self, const Tensor& result) {
  if (const Tag* tag = split::positions_of(self); tag != nullptr && result.dim() == self.dim()) {
    const Tensor part = split::positions_part(op, result, tag->dim, *tag);
    return split::with_positions(fitted(op, split::untagged(self), part), *tag);
  }
  if (split::positions_of(result) != nullptr)
    return fitted(op, self, split::whole_positions(result));
  const bool takes_part = !is_split(self) && self.shape() != split::whole_shape(result) &&
                          self.shape() == result.shape();
  check(takes_part || split::whole_shape(result) == split::whole_shape(self),
        "{}: shape {} does not broadcast to {}", op, split::whole_shape(result),
        split::whole_shape(self));
  if (takes_part) return result;
  return is_split(self) ? split_like(result, self) : make_whole(result);
}

/// Gives `self` the values and the history of `result`.
const Tensor& become(const char* op, const Tensor& self, const Tensor& result) {
  Tensor converted = result.to(self.dtype());
  TensorImpl& impl = impl_of(self);
  if (tagged(self, result)) {
    converted = fitted(op, self, converted);
    if (split::features_in(split::of(self)) == nullptr && !(self.requires_grad() && self.is_leaf()))
      impl.tag = impl_of(converted).tag;
    if (impl.base && !impl.base->placement) split::share_split(self, *impl.base);
  }
  kernels::copy(held_array(converted), held_array(self));
  if (impl_of(converted).source == Source::samples) impl.source = Source::samples;
  impl.array.storage().bump_version();
  if (is_grad_enabled() && converted.requires_grad()) {
    impl.origin = impl_of(converted).origin;
    impl.requires_grad = true;
    ++impl.rewrites;
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): it is *this
}

/// self = function(self, other, rest...), in one pass over memory. If the write needs a history or
/// a tensor has a tag, `out_of_place` computes the result, which is then copied into `self`.
template <class... Rest>
const Tensor& update(const char* op, const Tensor& self, const Operand& other, DType result,
                     const auto& out_of_place, functor::Any function, const Rest&... rest) {
  check(same_or_lower_kind(result, self.dtype()), "{}: cannot write a {} result to a {} tensor", op,
        result, self.dtype());
  const bool recorded = check_write(op, self, other.tensor());
  const Operand source = apart_from(self, other);
  // The op may save its input, which is about to be overwritten.
  if (recorded) return become(op, self, out_of_place(self.clone(), source));
  if (tagged(self, source.tensor())) return become(op, self, out_of_place(self, source));
  const PureOp same_device(op, {self, source.tensor()});
  kernels::map(function, {array_of(self), kernel_operand(source), rest...}, array_of(self));
  array_of(self).storage().bump_version();
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): it is *this
}

/// `source` in the shape of `self`, whose old values get a gradient of 0.
Tensor replacement(const Operand& self, const Operand& source) {
  if (tagged(self.tensor(), source.tensor()))
    return split::elementwise("copy_", self, source, replacement, split::Terms::copied);
  PureOp op("copy_", {self.tensor(), source.tensor()});
  const Shape shape = broadcast_shapes("copy_", self.tensor().shape(), source.tensor().shape());
  return op.finish(source.tensor().expand(shape).clone(), [](autograd::Backward& back) {
    if (back.needs_grad(0)) zeroed_grad_sink(back, 0);
    back.add_grad(1, back.grad());
  });
}

DType common_type(const Operand& a, const Operand& b) { return result_type({&a, &b}); }

}  // namespace

const Tensor& Tensor::copy_(const Tensor& source) const {
  const bool recorded = check_write("copy_", *this, source);
  if (recorded || tagged(*this, source))
    return become("copy_", *this, replacement(*this, source.to(device())));
  const NoGrad no_grad;
  return become("copy_", *this, apart_from(*this, source).tensor());
}

const Tensor& Tensor::fill_(Scalar value) const {
  check_fits("fill_", value, dtype());
  if (check_write("fill_", *this, {}) || tagged(*this))
    return masked_fill_(eq(0, 0).to(device()), value);
  kernels::fill(array_of(*this), value);
  array_of(*this).storage().bump_version();
  return *this;
}

const Tensor& Tensor::add_(const Operand& other, Scalar alpha) const {
  const DType result =
      std::max(common_type(*this, other), alpha.dtype() == float32 ? float16 : boolean);
  const auto sum = [&](const Tensor& self, const Operand& term) {
    return term.scalar() ? self + term.scalar()->as<double>() * alpha.as<double>()
                         : self + term * alpha;
  };
  return update("add_", *this, other, result, sum, functor::AddProduct{}, alpha);
}

const Tensor& Tensor::sub_(const Operand& other) const {
  check(dtype() != boolean, "sub_: cannot subtract bool tensors");
  return update("sub_", *this, other, common_type(*this, other), sub, functor::Sub{});
}

const Tensor& Tensor::mul_(const Operand& other) const {
  return update("mul_", *this, other, common_type(*this, other), mul, functor::Mul{});
}

const Tensor& Tensor::div_(const Operand& other) const {
  const DType common = common_type(*this, other);
  return update("div_", *this, other, is_floating_point(common) ? common : float32, div,
                functor::Div{});
}

const Tensor& Tensor::clamp_(std::optional<Scalar> min, std::optional<Scalar> max) const {
  const Tensor result = clamp(check_write("clamp_", *this, {}) ? clone() : *this, min, max);
  check(same_or_lower_kind(result.dtype(), dtype()),
        "clamp_: cannot write a {} result to a {} tensor", result.dtype(), dtype());
  return become("clamp_", *this, result);
}

const Tensor& Tensor::masked_fill_(const Tensor& mask, Scalar value) const {
  check_write("masked_fill_", *this, mask);
  return become("masked_fill_", *this, masked_fill(*this, mask, value));
}

}  // namespace shardgrad
