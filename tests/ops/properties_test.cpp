// Seeded random programs, checked against naive models. A failure names its seed.

#include <algorithm>
#include <numeric>
#include <random>

#include "support/checks.h"

namespace {

using sg::Shape;
using sg::Tensor;
using Integers = std::vector<std::int64_t>;

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) { sg::manual_seed(seed); }

  /// From 0 to `limit` - 1. The standard's distributions differ between libraries.
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(engine_() % limit); }
  Shape shape(std::int64_t smallest) {
    Shape sizes;
    for (std::int64_t dims = below(5); dims > 0; --dims) sizes.push_back(smallest + below(4));
    return sizes;
  }

 private:
  std::mt19937 engine_;
};

Shape coordinates(std::int64_t element, const Shape& shape) {
  Shape at = shape;
  for (std::int64_t dim = shape.size() - 1; dim >= 0; element /= shape[dim--])
    at[dim] = element % shape[dim];
  return at;
}

/// The row-major place of coordinates in a shape that may broadcast to them.
std::int64_t place(const Shape& at, const Shape& shape) {
  std::int64_t element = 0;
  for (std::int64_t dim = -shape.size(); dim < 0; ++dim)
    element = element * shape[dim] + (shape[dim] == 1 ? 0 : at[dim]);
  return element;
}

Tensor small_integers(const Shape& shape) {
  return sg::randint(-9, 10, shape, {.dtype = sg::float64, .requires_grad = true});
}

TEST(Property, BroadcastingMatchesIndexArithmetic) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Shape whole = dice.shape(seed % 5 == 0 ? 0 : 1);
    Shape left = whole;
    Shape right = whole;
    for (std::int64_t dim = 0; dim < whole.size(); ++dim) {
      if (dice.below(2) == 0) (dice.below(2) == 0 ? left : right)[dim] = 1;
    }
    while (!left.empty() && left[0] == 1 && dice.below(2) == 0) left.erase(0);
    if (dice.below(2) == 0) std::swap(left, right);

    const Tensor a = small_integers(left);
    const Tensor b = small_integers(right);
    const Tensor grad = small_integers(whole).detach();
    const Tensor product = a * b;
    ASSERT_EQ(product.shape(), whole);
    product.backward(grad);

    const Integers as = a.to_vector<std::int64_t>();
    const Integers bs = b.to_vector<std::int64_t>();
    const Integers grads = grad.to_vector<std::int64_t>();
    Integers products;
    Integers a_grad(as.size());
    Integers b_grad(bs.size());
    for (std::int64_t element = 0; element < whole.numel(); ++element) {
      const std::int64_t i = place(coordinates(element, whole), left);
      const std::int64_t j = place(coordinates(element, whole), right);
      products.push_back(as[i] * bs[j]);
      a_grad[i] += grads[element] * bs[j];
      b_grad[j] += grads[element] * as[i];
    }
    ASSERT_EQ(product.to_vector<std::int64_t>(), products);
    ASSERT_EQ(a.grad().to_vector<std::int64_t>(), a_grad);
    ASSERT_EQ(b.grad().to_vector<std::int64_t>(), b_grad);
  }
}

/// A view beside its model, which has no strides: it lists the base's element for each of its own.
struct ModelledView {
  Tensor tensor;
  Shape shape;
  Integers sources;
  bool shares_base = true;

  /// Moves on to `next`, whose coordinates `to_old` turns into those of the present view.
  void become(Tensor next, const Shape& next_shape, const std::function<void(Shape&)>& to_old) {
    Integers next_sources;
    for (std::int64_t element = 0; element < next_shape.numel(); ++element) {
      Shape at = coordinates(element, next_shape);
      to_old(at);
      next_sources.push_back(sources[place(at, shape)]);
    }
    *this = {std::move(next), next_shape, next_sources, shares_base};
  }

  void reshape(Dice& dice) {
    std::int64_t rest = shape.numel();
    shape = {};
    while (shape.size() < 3 && dice.below(4) != 0) {
      const std::int64_t size = 1 + dice.below(4);
      if (rest % size != 0) continue;
      shape.push_back(size);
      rest /= size;
    }
    shape.insert(dice.below(shape.size() + 1), rest);
    try {
      tensor = tensor.view(shape);
    } catch (const sg::Error&) {
      EXPECT_FALSE(tensor.is_contiguous());
      tensor = tensor.reshape(shape);
      shares_base = false;
    }
  }

  void take_random_view(Dice& dice) {
    const std::int64_t choice = shape.empty() ? 0 : dice.below(5);
    if (choice == 0) return reshape(dice);
    Shape next = shape;
    const std::int64_t dim = dice.below(shape.size());
    const std::int64_t other = dice.below(shape.size());
    const std::int64_t start = dice.below(shape[dim]);
    const std::int64_t step = 1 + dice.below(2);
    if (choice == 1) {
      std::swap(next[dim], next[other]);
      become(tensor.transpose(dim, other - shape.size()), next,
             [=](Shape& at) { std::swap(at[dim], at[other]); });
    } else if (choice == 2) {
      next[dim] = (shape[dim] - start + step - 1) / step;
      become(tensor.slice(dim, start, shape[dim], step), next,
             [=](Shape& at) { at[dim] = start + step * at[dim]; });
    } else if (choice == 3) {
      next.erase(dim);
      become(tensor.select(dim, start), next, [=](Shape& at) { at.insert(dim, start); });
    } else if (shape.size() < 5) {
      next.insert(dim, step);
      become(tensor.unsqueeze(dim).expand(next), next, [=](Shape& at) { at.erase(dim); });
    }
  }
};

TEST(Property, ChainsOfViewsMatchAListOfIndices) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Shape shape = dice.shape(1);
    Integers numbers(shape.numel());
    std::iota(numbers.begin(), numbers.end(), 0);
    const Tensor base =
        sg::from_data(numbers, shape, {.dtype = sg::float64, .requires_grad = true});
    ModelledView view{base, shape, numbers};
    for (int step = 0; step < 6; ++step) {
      view.take_random_view(dice);
      ASSERT_EQ(view.tensor.shape(), view.shape);
      ASSERT_EQ(view.tensor.to_vector<std::int64_t>(), view.sources);
    }

    const Tensor grad = small_integers(view.shape).detach();
    view.tensor.backward(grad);
    const Integers grads = grad.to_vector<std::int64_t>();
    Integers base_grad(numbers.size());
    Integers uses(numbers.size());
    for (std::size_t i = 0; i < grads.size(); ++i) {
      base_grad[view.sources[i]] += grads[i];
      ++uses[view.sources[i]];
    }
    ASSERT_EQ(base.grad().to_vector<std::int64_t>(), base_grad);

    if (std::ranges::max(uses) > 1) continue;  // repeated elements cannot be written
    view.tensor.detach().add_(1000);
    for (const std::int64_t source : view.sources) numbers[source] += view.shares_base ? 1000 : 0;
    ASSERT_EQ(base.to_vector<std::int64_t>(), numbers);
  }
}

/// A smooth op on two 3 by 3 matrices that gives a third.
Tensor random_op(Dice& dice, const Tensor& a, const Tensor& b) {
  const std::int64_t dim = dice.below(2);
  switch (dice.below(14)) {
    case 0:
      return a + b;
    case 1:
      return a * sg::tanh(b);
    case 2:
      return a / (1 + b * b);
    case 3:
      return sg::matmul(a, sg::sin(b));
    case 4:
      return sg::linear(a, sg::sigmoid(b), a[1]);
    case 5:
      return a.transpose(0, 1);
    case 6:
      return a - b.mean(dim, true);
    case 7:
      return sg::softmax(a, dim);
    case 8:
      return sg::layer_norm(a, {3}, b[0], b.select(1, 2), 0.1);
    case 9:
      return sg::cat({a, b}, dim).slice(dim, 1, 6, 2);
    case 10:
      return sg::index_select(a, dim, sg::tensor({2, 0, 2}));
    case 11:
      return sg::scaled_dot_product_attention(a, b, a, {.is_causal = dim == 0});
    case 12:
      return a.clone().mul_(sg::cos(b)).add_(a.unbind(dim)[1]);
    default:
      return sg::dropout(sg::gelu(a), 0.25);
  }
}

TEST(Property, RandomGraphsMatchFiniteDifferences) {
  for (int seed = 0; seed < 150; ++seed) {
    const auto graph = [seed, start = Dice(seed)](std::vector<Tensor> nodes) {
      Dice dice = start;
      const auto pick = [&] { return nodes[dice.below(std::ssize(nodes))]; };
      for (int step = 0; step < 4 + seed % 8; ++step) {
        const Tensor a = dice.below(2) == 0 ? nodes.back() : pick();
        nodes.push_back(random_op(dice, a, pick()));
      }
      return nodes.back() + pick();
    };
    const sg::TensorOptions options{.dtype = sg::float64, .requires_grad = true};
    const std::vector inputs{sg::randn({3, 3}, options), sg::randn({3, 3}, options)};
    EXPECT_NO_THROW(sg::autograd::gradcheck(graph, inputs, {.atol = 1e-6, .rtol = 1e-5})) << seed;
  }
}

}  // namespace
