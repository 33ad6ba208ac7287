#include "shardgrad/autograd/ops/elementwise.h"

#include <cmath>
#include <numbers>

#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;
using autograd::Backward;
namespace functor = kernels::functor;

namespace {

/// function(operands...), broadcast, as a new tensor without history.
template <class... Operands>
Tensor compute(const char* op, functor::Any function, DType dtype, const Operands&... operands) {
  Shape shape;
  Device device = cpu;
  const auto include = [&](const Operand& operand) {
    if (operand.scalar()) return;
    const Array& array = array_of(operand.tensor());
    shape = shape.empty() ? array.shape() : broadcast_shapes(op, shape, array.shape());
    device = array.device();
  };
  (include(operands), ...);
  Array out(shape, dtype, device);
  kernels::map(function, {kernel_operand(operands)...}, out);
  return wrap(std::move(out));
}

DType real(DType dtype) { return is_floating_point(dtype) ? dtype : float32; }
DType real_and_widened(const Tensor& x) { return real(widened(x)); }

/// An operand in backward: the tensor that was saved, or else the number.
Operand restore(const Tensor& saved, const std::optional<Scalar>& number) {
  return number ? Operand(*number) : Operand(saved);
}

/// An op whose derivative is `slope(x)`.
Tensor unary(const char* name, functor::Any function, DType dtype, const Tensor& x,
             Tensor (*slope)(const Tensor&)) {
  if (tagged(x))
    return split::elementwise(
        name, x, [&](const Tensor& own) { return unary(name, function, dtype, own, slope); });
  PureOp op(name, {x});
  op.save({x});
  return op.finish(compute(name, function, dtype, x), [slope](Backward& back) {
    back.add_grad(0, back.grad() * slope(back.saved(0)));
  });
}

/// An op whose derivative is `slope(result)`.
Tensor unary_by_result(const char* name, functor::Any function, DType dtype, const Tensor& x,
                       Tensor (*slope)(const Tensor&)) {
  if (tagged(x))
    return split::elementwise(name, x, [&](const Tensor& own) {
      return unary_by_result(name, function, dtype, own, slope);
    });
  PureOp op(name, {x});
  Tensor y = compute(name, function, dtype, x);
  op.save({y});
  return op.finish(std::move(y), [slope](Backward& back) {
    back.add_grad(0, back.grad() * slope(back.saved(0)));
  });
}

template <class Activation>
Tensor activation(const char* name, DType dtype, const Tensor& x) {
  if (tagged(x))
    return split::elementwise(
        name, x, [&](const Tensor& own) { return activation<Activation>(name, dtype, own); });
  PureOp op(name, {x});
  Tensor y = compute(name, Activation{}, dtype, x);
  op.save({Activation::from_output ? y : x});
  return op.finish(std::move(y), [name, dtype](Backward& back) {
    back.add_grad(
        0, compute(name, functor::Gradient<Activation>{}, dtype, back.grad(), back.saved(0)));
  });
}

/// `maximum` or `minimum`. The gradient goes to the winner, and a tie shares it.
Tensor extremum(const char* name, functor::Any function, const Operand& a, const Operand& b,
                Tensor (*loses)(const Operand&, const Operand&)) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise(name, a, b, [&](const Operand& x, const Operand& y) {
      return extremum(name, function, x, y, loses);
    });
  PureOp op(name, {a.tensor(), b.tensor()});
  op.save({a.tensor(), b.tensor()});
  return op.finish(compute(name, function, result_type({&a, &b}), a, b),
                   [=, a = a.scalar(), b = b.scalar()](Backward& back) {
                     const Operand x = restore(back.saved(0), a);
                     const Operand y = restore(back.saved(1), b);
                     const Tensor share = where(x == y, back.grad() / 2, back.grad());
                     if (back.needs_grad(0)) back.add_grad(0, where(loses(x, y), 0, share));
                     if (back.needs_grad(1)) back.add_grad(1, where(loses(y, x), 0, share));
                   });
}

Tensor compare(const char* name, functor::Any function, const Operand& a, const Operand& b) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise(name, a, b, [&](const Operand& x, const Operand& y) {
      return compare(name, function, x, y);
    });
  PureOp op(name, {a.tensor(), b.tensor()});
  // Rounding both sides to their common type first makes bfloat16(0.1) equal to 0.1.
  const DType common = result_type({&a, &b});
  const auto rounded = [&](const Operand& side) -> Operand {
    if (!is_floating_point(common)) return side;
    if (!side.scalar()) return side.tensor().to(common);
    if (element_size(common) != 2) return side;
    return compute(name, functor::Copy{}, common, side).item();
  };
  return op.finish(compute(name, function, boolean, rounded(a), rounded(b)), [](Backward&) {});
}

/// A weight matrix under a mask is still the same for all samples, so this marks the result as
/// coming from parameters, which dropout needs to know. A result with one row is not marked, since
/// the other operand could be a batch of one sample and not a mask.
Tensor maybe_masked_weight(Tensor result, const Operand& a, const Operand& b) {
  TensorImpl& impl = impl_of(result);
  const Shape& shape = impl.array.shape();
  const auto is_weight = [&](const Tensor& x) {
    return x.defined() && source_of(impl_of(x)) == Source::parameters && x.shape() == shape;
  };
  if (impl.source == Source::other && shape.size() == 2 &&
      (is_weight(a.tensor()) || is_weight(b.tensor())) && shape[0] > 1)
    impl.source = Source::parameters;
  return result;
}

Tensor only_bool(const char* op, const Tensor& x) {
  check(x.dtype() == boolean, "{}: needs a bool tensor, got {}", op, x.dtype());
  return x;
}

Tensor choose(const char* name, DType dtype, const Tensor& condition, const Operand& a,
              const Operand& b) {
  if (tagged(condition, a.tensor(), b.tensor())) {
    using split::kept;
    const split::Local own(name, {{a.tensor(), kept(a.tensor())},
                                  {b.tensor(), kept(b.tensor())},
                                  {condition, kept(condition)}});
    return own.result(
        choose(name, dtype, own[2], a.scalar() ? a : own[0], b.scalar() ? b : own[1]));
  }
  PureOp op(name, {a.tensor(), b.tensor(), only_bool(name, condition)});
  for (const std::optional<Scalar>& number : {a.scalar(), b.scalar()}) {
    if (number) check_fits(name, *number, dtype);
    if (number && std::isinf(number->as<double>())) Access::allow_infinity(op);
  }
  op.save({condition});
  Tensor chosen =
      op.finish(compute(name, functor::Where{}, dtype, condition, a, b), [](Backward& back) {
        if (back.needs_grad(0)) back.add_grad(0, where(back.saved(0), back.grad(), 0));
        if (back.needs_grad(1)) back.add_grad(1, where(back.saved(0), 0, back.grad()));
      });
  return maybe_masked_weight(std::move(chosen), a, b);
}

/// Rounds to whole numbers, which integers already are. The slope is 0.
Tensor to_whole_numbers(const char* name, functor::Any function, const Tensor& x) {
  check(x.dtype() != boolean, "{}: cannot round a bool tensor", name);
  if (!is_floating_point(x.dtype())) return x.clone();
  if (tagged(x))
    return split::elementwise(
        name, x, [&](const Tensor& own) { return to_whole_numbers(name, function, own); });
  PureOp op(name, {x});
  return op.finish(compute(name, function, x.dtype(), x),
                   [](Backward& back) { zeroed_grad_sink(back, 0); });
}

/// The dtype of a floor division or of its remainder.
DType division_type(const char* op, const Operand& a, const Operand& b) {
  const DType dtype = result_type({&a, &b});
  check(dtype != boolean, "{}: cannot divide bool tensors", op);
  if (is_floating_point(dtype)) return dtype;
  check(b.scalar() ? b.scalar()->as<double>() != 0 : all(b.tensor()).item<bool>(),
        "{}: integers cannot be divided by 0", op);
  return dtype;
}

/// For each element of a matrix, how far above the main diagonal it is.
Tensor diagonal_offsets(const char* op, const Tensor& x) {
  check(x.dim() >= 2, "{}: needs at least two dimensions, got {}", op, x.shape());
  const Shape whole = split::whole_shape(x);
  return arange(whole[-1], {.device = x.device()}) -
         arange(whole[-2], {.device = x.device()}).unsqueeze(1);
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise("add", a, b, add, split::Terms::added);
  PureOp op("add", {a.tensor(), b.tensor()});
  return op.finish(compute("add", functor::Add{}, result_type({&a, &b}), a, b), [](Backward& back) {
    back.add_grad(0, back.grad());
    back.add_grad(1, back.grad());
  });
}

Tensor sub(const Operand& a, const Operand& b) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise("sub", a, b, sub, split::Terms::added);
  const DType dtype = result_type({&a, &b});
  check(dtype != boolean, "sub: cannot subtract bool tensors");
  PureOp op("sub", {a.tensor(), b.tensor()});
  return op.finish(compute("sub", functor::Sub{}, dtype, a, b), [](Backward& back) {
    back.add_grad(0, back.grad());
    if (back.needs_grad(1)) back.add_grad(1, -back.grad());
  });
}

Tensor mul(const Operand& a, const Operand& b) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise("mul", a, b, mul, split::Terms::scaled);
  PureOp op("mul", {a.tensor(), b.tensor()});
  op.save({op.needs_grad(1) ? a.tensor() : Tensor(), op.needs_grad(0) ? b.tensor() : Tensor()});
  Tensor product = op.finish(compute("mul", functor::Mul{}, result_type({&a, &b}), a, b),
                             [a = a.scalar(), b = b.scalar()](Backward& back) {
                               if (back.needs_grad(0))
                                 back.add_grad(0, back.grad() * restore(back.saved(1), b));
                               if (back.needs_grad(1))
                                 back.add_grad(1, back.grad() * restore(back.saved(0), a));
                             });
  return maybe_masked_weight(std::move(product), a, b);
}

Tensor div(const Operand& a, const Operand& b) {
  if (tagged(a.tensor(), b.tensor()))
    return split::elementwise("div", a, b, div, split::Terms::scaled);
  PureOp op("div", {a.tensor(), b.tensor()});
  op.save({op.needs_grad(1) ? a.tensor() : Tensor(), b.tensor()});
  return op.finish(compute("div", functor::Div{}, real(result_type({&a, &b})), a, b),
                   [a = a.scalar(), b = b.scalar()](Backward& back) {
                     const Operand divisor = restore(back.saved(1), b);
                     if (back.needs_grad(0)) back.add_grad(0, back.grad() / divisor);
                     if (back.needs_grad(1))
                       back.add_grad(
                           1, -back.grad() * (restore(back.saved(0), a) / divisor / divisor));
                   });
}

Tensor ops::floor_divide(const Operand& a, const Operand& b) {
  constexpr const char* name = "floor_divide";
  if (tagged(a.tensor(), b.tensor())) return split::elementwise(name, a, b, floor_divide);
  PureOp op(name, {a.tensor(), b.tensor()});
  return op.finish(compute(name, functor::FloorDivide{}, division_type(name, a, b), a, b),
                   [](Backward& back) {
                     for (const std::size_t input : {0, 1}) {
                       if (back.needs_grad(input)) zeroed_grad_sink(back, input);
                     }
                   });
}

Tensor ops::remainder(const Operand& a, const Operand& b) {
  constexpr const char* name = "remainder";
  if (tagged(a.tensor(), b.tensor())) return split::elementwise(name, a, b, remainder);
  PureOp op(name, {a.tensor(), b.tensor()});
  if (op.needs_grad(1)) op.save({a.tensor(), b.tensor()});
  return op.finish(
      compute(name, functor::Remainder{}, division_type(name, a, b), a, b),
      [a = a.scalar()](Backward& back) {
        back.add_grad(0, back.grad());
        if (back.needs_grad(1))
          back.add_grad(1, -back.grad() * floor_divide(restore(back.saved(0), a), back.saved(1)));
      });
}

Tensor pow(const Operand& base, const Operand& exponent) {
  if (tagged(base.tensor(), exponent.tensor()))
    return split::elementwise("pow", base, exponent, pow, split::Terms::scaled);
  DType dtype = result_type({&base, &exponent});
  if (modes().autocast && element_size(dtype) == 2) dtype = float32;
  const auto fixed = exponent.scalar().value_or(0).as<double>();
  check(is_floating_point(dtype) || fixed >= 0, "pow: integers cannot have the negative power {}",
        fixed);
  PureOp op("pow", {base.tensor(), exponent.tensor()});
  op.save({base.tensor(), exponent.tensor()});
  Tensor result;
  if (fixed == 1) {
    result = compute("pow", functor::Copy{}, dtype, base);
  } else {
    result = fixed == 2 ? compute("pow", functor::Mul{}, dtype, base, base)
                        : compute("pow", functor::Pow{}, dtype, base, exponent);
  }
  return op.finish(std::move(result), [fixed, a = base.scalar(),
                                       b = exponent.scalar()](Backward& back) {
    const Tensor& grad = back.grad();
    const Tensor x =
        a ? full({}, *a, {.dtype = compute_type(grad.dtype()), .device = grad.device()})
          : back.saved(0).to(grad.dtype());
    if (b)
      return back.add_grad(0, fixed == 0 ? zeros_like(grad) : grad * (fixed * pow(x, fixed - 1)));
    const Tensor& y = back.saved(1);
    if (back.needs_grad(0)) back.add_grad(0, where(y == 0, 0, grad * (y * pow(x, y - 1.0))));
    if (back.needs_grad(1))
      back.add_grad(1, grad * where((x == 0) & (y >= 0), 0, pow(x, y) * log(x)));
  });
}

Tensor maximum(const Operand& a, const Operand& b) {
  return extremum("maximum", functor::Maximum{}, a, b, lt);
}
Tensor minimum(const Operand& a, const Operand& b) {
  return extremum("minimum", functor::Minimum{}, a, b, gt);
}

Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max) {
  check(min || max, "clamp: needs a minimum or a maximum");
  if (tagged(x))
    return split::elementwise("clamp", x, [&](const Tensor& own) { return clamp(own, min, max); });
  PureOp op("clamp", {x});
  op.save({x});
  const Tensor raised = min ? maximum(x, *min) : x;
  return op.finish(max ? minimum(raised, *max) : raised, [=](Backward& back) {
    const Tensor above = min ? where(back.saved(0) >= *min, back.grad(), 0) : back.grad();
    back.add_grad(0, max ? where(back.saved(0) <= *max, above, 0) : above);
  });
}

Tensor neg(const Tensor& x) {
  check(x.dtype() != boolean, "neg: cannot negate a bool tensor; use logical_not");
  return x * -1;
}

Tensor abs(const Tensor& x) { return unary("abs", functor::Abs{}, x.dtype(), x, sign); }
Tensor sign(const Tensor& x) {
  return unary_by_result("sign", functor::Sign{}, x.dtype(), x, zeros_like);
}
Tensor exp(const Tensor& x) {
  return unary_by_result("exp", functor::Exp{}, real_and_widened(x), x,
                         [](const Tensor& y) { return y; });
}
Tensor log(const Tensor& x) {
  if (tagged(x)) return split::elementwise("log", x, log);
  const DType dtype = real_and_widened(x);
  PureOp op("log", {x});
  op.save({x});
  return op.finish(compute("log", functor::Log{}, dtype, x),
                   [](Backward& back) { back.add_grad(0, back.grad() / back.saved(0)); });
}
Tensor log1p(const Tensor& x) {
  return unary("log1p", functor::Log1p{}, real_and_widened(x), x,
               [](const Tensor& at) { return 1 / (1 + at); });
}
Tensor sqrt(const Tensor& x) {
  return unary_by_result("sqrt", functor::Sqrt{}, real(x.dtype()), x,
                         [](const Tensor& y) { return 0.5 / y; });
}
Tensor rsqrt(const Tensor& x) {
  return unary_by_result("rsqrt", functor::Rsqrt{}, real_and_widened(x), x, [](const Tensor& y) {
    const Tensor wide = y.to(compute_type(y.dtype()));  // the cube overflows float16 early
    return -0.5 * wide * wide * wide;
  });
}
Tensor sin(const Tensor& x) { return unary("sin", functor::Sin{}, real(x.dtype()), x, cos); }
Tensor cos(const Tensor& x) {
  return unary("cos", functor::Cos{}, real(x.dtype()), x,
               [](const Tensor& at) { return -sin(at); });
}

Tensor ops::reciprocal(const Tensor& x) { return 1 / x.to(widened(x)); }
Tensor ops::expm1(const Tensor& x) {
  return unary("expm1", functor::Expm1{}, real_and_widened(x), x, exp);
}
Tensor ops::erf(const Tensor& x) {
  return unary("erf", functor::Erf{}, real(x.dtype()), x,
               [](const Tensor& at) { return 2 * std::numbers::inv_sqrtpi * exp(-at * at); });
}
Tensor ops::floor(const Tensor& x) { return to_whole_numbers("floor", functor::Floor{}, x); }
Tensor ops::ceil(const Tensor& x) { return to_whole_numbers("ceil", functor::Ceil{}, x); }
Tensor ops::round(const Tensor& x) { return to_whole_numbers("round", functor::Round{}, x); }

Tensor tanh(const Tensor& x) { return activation<functor::Tanh>("tanh", real(x.dtype()), x); }
Tensor sigmoid(const Tensor& x) {
  return activation<functor::Sigmoid>("sigmoid", real(x.dtype()), x);
}
Tensor relu(const Tensor& x) { return activation<functor::Relu>("relu", x.dtype(), x); }
Tensor silu(const Tensor& x) { return activation<functor::Silu>("silu", real(x.dtype()), x); }
Tensor gelu(const Tensor& x, std::string_view approximate) {
  check(approximate == "none" || approximate == "tanh",
        "gelu: approximate must be 'none' or 'tanh', got '{}'", approximate);
  return approximate == "tanh" ? activation<functor::GeluTanh>("gelu", real(x.dtype()), x)
                               : activation<functor::Gelu>("gelu", real(x.dtype()), x);
}

Tensor eq(const Operand& a, const Operand& b) { return compare("eq", functor::Equal{}, a, b); }
Tensor ne(const Operand& a, const Operand& b) { return compare("ne", functor::NotEqual{}, a, b); }
Tensor lt(const Operand& a, const Operand& b) { return compare("lt", functor::Less{}, a, b); }
Tensor le(const Operand& a, const Operand& b) { return compare("le", functor::LessEqual{}, a, b); }
Tensor gt(const Operand& a, const Operand& b) { return compare("gt", functor::Greater{}, a, b); }
Tensor ge(const Operand& a, const Operand& b) {
  return compare("ge", functor::GreaterEqual{}, a, b);
}
Tensor isnan(const Tensor& x) { return ne(x, x); }
Tensor isfinite(const Tensor& x) { return (x > -INFINITY) & (x < INFINITY); }
Tensor logical_not(const Tensor& x) { return x == 0; }
Tensor logical_and(const Tensor& a, const Tensor& b) {
  return compare("logical_and", functor::And{}, a, b);
}
Tensor logical_or(const Tensor& a, const Tensor& b) {
  return compare("logical_or", functor::Or{}, a, b);
}
Tensor operator~(const Tensor& x) { return logical_not(only_bool("~", x)); }
Tensor operator&(const Tensor& a, const Tensor& b) {
  return logical_and(only_bool("&", a), only_bool("&", b));
}
Tensor operator|(const Tensor& a, const Tensor& b) {
  return logical_or(only_bool("|", a), only_bool("|", b));
}

bool ops::allclose(const Tensor& a, const Tensor& b, double rtol, double atol, bool equal_nan) {
  check(a.dtype() == b.dtype(), "allclose: dtypes differ: {} and {}", a.dtype(), b.dtype());
  check(rtol >= 0 && atol >= 0, "allclose: rtol and atol cannot be negative, got {} and {}", rtol,
        atol);
  if (!tagged(a, b)) broadcast_shapes("allclose", a.shape(), b.shape());
  const NoGrad no_grad;
  const Tensor wanted = b.to(compute_type(real(b.dtype())));
  // Subtracting first keeps the difference between large integers.
  const Tensor error = abs(a.to(compute_type(a.dtype())) - b);
  const Tensor close = (a == b) | (isfinite(error) & (error <= atol + rtol * abs(wanted)));
  return all(equal_nan ? close | (isnan(a) & isnan(b)) : close).item<bool>();
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  return choose("where", result_type({&a, &b}), condition, a, b);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  check_fits("masked_fill", value, x.dtype());
  // A real `value` would make the kernel compute in floating point, and round large integers.
  const bool integral = !is_floating_point(x.dtype()) && x.dtype() != boolean;
  return choose("masked_fill", x.dtype(), mask, integral ? Scalar(value.as<std::int64_t>()) : value,
                x);
}

Tensor tril(const Tensor& x, std::int64_t diagonal) {
  return masked_fill(x, diagonal_offsets("tril", x) > diagonal, 0);
}
Tensor triu(const Tensor& x, std::int64_t diagonal) {
  return masked_fill(x, diagonal_offsets("triu", x) < diagonal, 0);
}

}  // namespace shardgrad
