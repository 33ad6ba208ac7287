// `linear_cross_entropy`, without the logits of all targets at once.
//
// The obvious way to drop a chunk's logits is to compute them again in backward, which is a fourth
// product beside the usual three. But for a summed loss, all that backward learns is one number,
// the gradient of the sum, and every other gradient is proportional to it. So forward guesses that
// number and runs each chunk's backward at once, and the real backward only rescales the results. A
// chunk is an ordinary graph of ordinary ops, so it supports all their options.

#include <array>

#include "shardgrad/autograd/class_losses.h"
#include "shardgrad/autograd/ops/creation.h"
#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/ops/support.h"
#include "shardgrad/autograd/split/rules.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr const char* head_op = "linear_cross_entropy";

/// The inputs that may need a gradient, in this order.
using HeadInputs = std::array<Tensor, 4>;
enum : std::uint8_t { head_x, head_weight, head_bias, head_class_weights };

struct HeadSettings {
  std::int64_t classes;
  std::int64_t ignored;
  double smoothing;
  bool is_summed;           // as opposed to a loss for each target
  std::int64_t chunk_size;  // 0 to choose one
  std::optional<DType> autocast = modes().autocast;
  /// In the chunks, this rank's share of the classes; null if it has all.
  std::shared_ptr<const Tag> vocabulary;

  Tensor losses(const Tensor& logits, const Tensor& targets, const Tensor& weights) const {
    return weighted_class_losses(head_op, logits, classes, targets, weights, ignored, smoothing);
  }
};

/// Tensor cores need aligned rows, and padding the weight costs far less than copying the logits.
Tensor padded_for_device(const Tensor& x) {
  constexpr std::int64_t unit = 64;
  if (!x.defined() || x.device().type != DeviceType::cuda || x.size(0) % unit == 0) return x;
  Shape rest = x.shape();
  rest[0] = unit - x.size(0) % unit;
  return cat({x, zeros(rest, {.dtype = x.dtype(), .device = x.device()})});
}

Tensor losses_at_once(const HeadInputs& inputs, const Tensor& targets, const HeadSettings& head) {
  const auto& [x, weight, bias, class_weights] = inputs;
  const Tensor logits = tagged(x, weight, bias)
                            ? split::linear(x, weight, bias, Activation::none)
                            : linear(x, padded_for_device(weight), padded_for_device(bias));
  const Tensor losses = head.losses(logits, targets, class_weights);
  return head.is_summed ? losses.sum() : losses;
}

/// Goes through the rows of x a chunk at a time. Returns each row's loss, and the gradients of the
/// `wanted` inputs. `seeds` are the gradients of the losses.
std::pair<Tensor, HeadInputs> sweep_chunks(HeadInputs inputs, const Tensor& targets,
                                           const HeadSettings& head,
                                           const std::array<bool, 4>& wanted, const Tensor& seeds) {
  const TensorOptions wide{.dtype = compute_type(inputs[head_x].dtype()),
                           .device = targets.device()};
  const std::int64_t own_classes = inputs[head_weight].size(0);
  for (const std::size_t i : {head_weight, head_bias}) {
    if (!head.vocabulary) inputs[i] = padded_for_device(inputs[i]);
  }
  HeadInputs grads;
  const auto as_leaf = [](const Tensor& value, const Tensor& grad) {
    Tensor leaf = wrap(optional_array(value));
    if (grad.defined()) leaf.requires_grad_().set_grad_destination(grad);
    return leaf;
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i]) grads[i] = empty(inputs[i].shape(), wide);
    inputs[i] = as_leaf(inputs[i], i == head_x ? Tensor() : grads[i]);
  }

  const Tensor losses = empty(targets.shape(), wide);
  const Scoped own_graph(modes(), Modes{.autocast = head.autocast});
  for (std::int64_t first = 0; first < targets.numel(); first += head.chunk_size) {
    const auto chunk_of = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, first, first + head.chunk_size) : all;
    };
    Tensor logits = linear(as_leaf(chunk_of(inputs[head_x]), chunk_of(grads[head_x])),
                           inputs[head_weight], inputs[head_bias]);
    if (const auto& tag = head.vocabulary) split::with_split(logits, tag->group, 1, tag->cut);
    const Tensor own =
        split::untagged(head.losses(logits, chunk_of(targets), inputs[head_class_weights]));
    logits = {};  // so that their gradient can take their memory
    kernels::copy(array_of(own), array_of(chunk_of(losses)));
    if (own.requires_grad()) own.backward(chunk_of(seeds.expand(targets.shape())));
  }
  for (const std::size_t i : {head_weight, head_bias}) {
    if (wanted[i]) grads[i] = wrap(array_of(grads[i]).narrow(0, 0, own_classes));
  }
  return {losses, grads};
}

/// The gradient that backward is expected to bring for the summed loss. `divisor` is what a mean
/// divides that sum by, and is undefined for other reductions.
Tensor guessed_gradient(const HeadInputs& inputs, DType products, const Tensor& divisor) {
  const Tensor& x = inputs[head_x];
  const Tensor one = ones({}, {.dtype = compute_type(x.dtype()), .device = x.device()});
  if (products != float16) return divisor.defined() ? one / divisor : one;
  // The loss scale is not known yet, so this stands in for it, well inside float16's range.
  const Tensor& weights = inputs[head_class_weights];
  const Tensor largest = weights.defined() ? max(abs(weights)) : one;
  return 4096 / where(largest == 0, 1, largest);
}

/// Scales the saved gradients by the loss's true gradient over the guess, which is saved last.
void correct_guess(autograd::Backward& back) {
  Tensor ratio = back.grad() / back.saved(head_class_weights + 1);
  const bool is_right =
      ratio.dim() == 0 && ratio.device().type == DeviceType::cpu && ratio.item() == 1;
  if (ratio.dim() > 0) ratio = ratio.unsqueeze(1);  // only x has a gradient then
  for (std::size_t i = 0; i <= head_class_weights; ++i) {
    if (!back.needs_grad(i)) continue;
    Array grad = array_of(Access::take_saved(back, i));
    if (!is_right) {
      const Array scaled = reuse_or_allocate(grad);
      kernels::map(kernels::functor::Mul{}, {grad, array_of(ratio)}, scaled);
      grad = scaled;
    }
    back.add_grad(i, wrap(std::move(grad)));
  }
}

/// For inputs without tags.
Tensor losses_in_chunks(const HeadInputs& inputs, const Tensor& targets, const HeadSettings& head,
                        const Tensor& divisor) {
  const DType products = lowered(inputs[head_weight]);
  PureOp op(head_op, inputs);
  std::array<bool, 4> wanted{};
  for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = op.needs_grad(i);
  const auto rounded = [products](HeadInputs all, bool trains) {
    all[head_weight] = wrap(weight_for_product(all[head_weight], products, trains));
    return all;
  };

  // With `Reduction::none`, each target's loss may get a different gradient. A weight's gradient is
  // a sum over targets, which no single factor could correct, so backward makes the logits again.
  if (!head.is_summed && (wanted[head_weight] || wanted[head_bias] || wanted[head_class_weights])) {
    Tensor losses = sweep_chunks(rounded(inputs, wanted[head_weight]), targets, head, {}, {}).first;
    op.save({inputs[0], inputs[1], inputs[2], inputs[3], targets});
    return op.finish(std::move(losses), [head, wanted, products](autograd::Backward& back) {
      const HeadInputs saved{back.saved(0), back.saved(1).to(products), back.saved(2),
                             back.saved(3)};
      HeadInputs grads = sweep_chunks(saved, back.saved(4), head, wanted, back.grad()).second;
      for (std::size_t i = 0; i < grads.size(); ++i) back.add_grad(i, std::move(grads[i]));
    });
  }
  const Tensor guess = guessed_gradient(inputs, products, divisor);
  const auto [losses, grads] =
      sweep_chunks(rounded(inputs, wanted[head_weight]), targets, head, wanted, guess);
  op.save({grads[0], grads[1], grads[2], grads[3], guess});
  return op.finish(head.is_summed ? losses.sum() : wrap(array_of(losses)), correct_guess);
}

/// How many of these rows to take at a time, or 0 for all. Only shapes decide it.
std::int64_t chunk_size_for(const HeadInputs& inputs, const HeadSettings& head) {
  const Tensor& x = inputs[head_x];
  const std::int64_t rows = x.size(0);
  std::int64_t most = head.chunk_size;
  if (most == 0) {
    const std::int64_t element = element_size(lowered(x));
    // With chunks, the weight's gradient is held in 32 bits until backward. If all the logits take
    // less memory than that, chunks save nothing.
    const bool trains = is_grad_enabled() && inputs[head_weight].requires_grad();
    if (trains && rows * element <= x.size(1) * 4) return 0;
    // Each chunk reads the whole weight and adds to its gradient. With fewer rows than this, that
    // memory traffic would take longer than the arithmetic.
    const std::int64_t least = x.device().type == DeviceType::cuda ? 4096 / element : 512;
    most = std::max(least, (std::int64_t{1} << 24) / std::max<std::int64_t>(head.classes, 1));
  }
  return rows <= most ? 0 : std::min(round_up(ceil_div(rows, ceil_div(rows, most)), 8), most);
}

/// For a matrix x without a tag.
Tensor losses_of_rows(const HeadInputs& inputs, const Tensor& targets, HeadSettings head,
                      const Tensor& divisor) {
  const auto& [x, weight, bias, class_weights] = inputs;
  const bool is_whole = !is_split(weight) && !is_split(bias);
  const bool can_chunk = is_whole || (split::is_vocabulary(weight, 0) && head.classes > 1);
  head.chunk_size = can_chunk ? chunk_size_for(inputs, head) : 0;
  if (head.chunk_size == 0) return losses_at_once(inputs, targets, head);

  const split::Local own(head_op, {{weight, {-1, split::summed}}, split::all_of(x), {bias, {-1}}},
                         split::sum_around(weight));
  if (!is_whole) head.vocabulary = impl_of(weight).tag;
  return losses_in_chunks({own[1], own[0], own[2], split::untagged(class_weights)}, targets, head,
                          divisor);
}

/// The sum of the losses, or each of them.
Tensor head_losses(HeadInputs inputs, const Tensor& targets, const HeadSettings& head,
                   const Tensor& divisor) {
  Tensor& x = inputs[head_x];
  // If the positions are split, each rank computes the losses of its own. But if the same ranks
  // also split the classes, the positions are gathered below.
  if (split::in_context(x) ||
      (split::positions_of(x) != nullptr && !is_split(inputs[head_weight]))) {
    const split::Local own(head_op, {{x, split::without(x, x.dim() - 1, split::mixed)},
                                     split::all_of(inputs[head_weight]),
                                     split::all_of(inputs[head_bias]),
                                     split::all_of(inputs[head_class_weights]),
                                     {targets, split::kept(targets)}});
    const Tensor losses = head_losses({own[0], own[1], own[2], own[3]}, own[4], head, divisor);
    return head.is_summed && own.deciding() != nullptr
               ? split::add_terms(losses, own.deciding()->group, split::Sum::final)
               : own.result(losses);
  }
  x = split::whole_positions(x);
  if (is_split(x)) return losses_at_once(inputs, targets, head);

  x = split::untagged(x).reshape({targets.numel(), x.size(-1)});
  Tensor wanted = targets.flatten();
  // The CPU leaves out the rows of ignored targets. On a GPU they stay in, because the host would
  // have to wait to learn their number.
  Tensor counted;
  if (x.device().type == DeviceType::cpu && any(wanted == head.ignored).item<bool>()) {
    counted = nonzero(wanted != head.ignored).squeeze(1);
    x = index_select(x, 0, counted);
    wanted = index_select(wanted, 0, counted);
  }
  Tensor losses = losses_of_rows(inputs, wanted, head, divisor);
  if (head.is_summed) return losses;
  if (counted.defined()) {
    const Tensor none = zeros({targets.numel()}, {.dtype = losses.dtype(), .device = x.device()});
    losses = scatter_add(none, 0, counted, losses);
  }
  return as_result(losses.view(targets.shape()));
}

}  // namespace

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            // NOLINTNEXTLINE(performance-unnecessary-value-param): as released
                            const Tensor& bias, CrossEntropyOptions options) {
  check_floating(head_op, x);
  check_smoothing(head_op, options.label_smoothing);
  check(options.chunk_size >= 0, "{}: chunk_size cannot be negative, got {}", head_op,
        options.chunk_size);
  const Tensor wanted = split::untagged(make_whole(targets));
  const Shape features = split::whole_shape(x);
  const Shape matrix = split::whole_shape(weight);
  check(x.dim() >= 1 && weight.dim() == 2 &&
            (features[-1] == matrix[1] || x.size(-1) == weight.size(1)) &&
            wanted.shape() == Shape(features.begin(), features.end() - 1),
        "{}: expected an input [..., features], a weight [classes, features] and targets [...], "
        "got {}, {} and {}",
        head_op, features, matrix, wanted.shape());
  if (bias.defined()) {
    check(split::whole_shape(bias) == Shape{matrix[0]} || bias.shape() == Shape{weight.size(0)},
          "{}: bias {} does not fit weight {}", head_op, bias.shape(), weight.shape());
  }
  for (const Tensor* other : {&weight, &bias, &wanted}) {
    if (!other->defined()) continue;
    check(other->device() == x.device(), "{}: tensors are on different devices: {} and {}", head_op,
          x.device(), other->device());
  }

  const HeadSettings head{matrix[0], options.ignore_index, options.label_smoothing,
                          options.reduction != Reduction::none, options.chunk_size};
  const Tensor weights = class_weights(head_op, options.weight, x, head.classes);
  Tensor divisor;
  if (options.reduction == Reduction::mean)
    divisor = total_weight(head_op, wanted, head.ignored, weights);
  const Tensor losses = head_losses({x, weight, bias, weights}, wanted, head, divisor);
  return (divisor.defined() ? losses / divisor : losses).to(widened(x));
}

}  // namespace shardgrad
