#include "shardgrad/nn/init.h"

#include <cmath>

#include "shardgrad/autograd/ops/support.h"

namespace shardgrad::nn::init {
namespace {

using detail::check;
using kernels::Distribution;

/// How many inputs feed one output (`side` 1), or the reverse (`side` 0).
double fan(const Tensor& weight, std::int64_t side) {
  check(weight.dim() >= 2, "init: fan-in and fan-out need at least two dimensions, got {}",
        weight.shape());
  const Shape shape = weight.full_shape();
  const std::int64_t field = Shape(shape.begin() + 2, shape.end()).numel();
  return static_cast<double>(std::max<std::int64_t>(shape[side] * field, 1));
}

double xavier_deviation(const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan(weight, 0) + fan(weight, 1)));
}

double kaiming_deviation(const Tensor& weight, double slope) {
  return std::sqrt(2 / (1 + slope * slope) / fan(weight, 1));
}

void uniform_with_deviation(const Tensor& tensor, double deviation) {
  uniform_(tensor, -std::numbers::sqrt3 * deviation, std::numbers::sqrt3 * deviation);
}

}  // namespace

void constant_(const Tensor& tensor, double value) { detail::initialise(tensor, {.a = value}); }
void zeros_(const Tensor& tensor) { constant_(tensor, 0); }
void ones_(const Tensor& tensor) { constant_(tensor, 1); }

void uniform_(const Tensor& tensor, double low, double high) {
  detail::check_floating("uniform_", tensor);
  check(low <= high, "uniform_: low must not exceed high, got {} and {}", low, high);
  detail::initialise(tensor, {Distribution::uniform, low, high});
}

void normal_(const Tensor& tensor, double mean, double std) {
  detail::check_floating("normal_", tensor);
  check(std >= 0, "normal_: the deviation cannot be negative, got {}", std);
  detail::initialise(tensor, {Distribution::normal, mean, std});
}

void xavier_uniform_(const Tensor& tensor, double gain) {
  uniform_with_deviation(tensor, xavier_deviation(tensor, gain));
}
void xavier_normal_(const Tensor& tensor, double gain) {
  normal_(tensor, 0, xavier_deviation(tensor, gain));
}
void kaiming_uniform_(const Tensor& tensor, double negative_slope) {
  uniform_with_deviation(tensor, kaiming_deviation(tensor, negative_slope));
}
void kaiming_normal_(const Tensor& tensor, double negative_slope) {
  normal_(tensor, 0, kaiming_deviation(tensor, negative_slope));
}

void copy_(const Tensor& tensor, const Tensor& whole) {
  check(whole.shape() == tensor.full_shape(), "init::copy_: shapes differ: {} and {}",
        tensor.full_shape(), whole.shape());
  detail::assign(tensor, whole);
}

}  // namespace shardgrad::nn::init
