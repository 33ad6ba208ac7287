// A model that the library has no layers for, from public ops alone. The fixture comes from
// tests/fixtures/make_llama_block.py.

#include "ops/devices.h"
#include "support/checks.h"

namespace {

using sg::Tensor;

constexpr std::int64_t head_size = 4;

/// Turns each pair of features (i, i + half) by an angle that grows with the position.
Tensor rotate(const Tensor& x) {
  const sg::TensorOptions options{.dtype = x.dtype(), .device = x.device()};
  const Tensor speeds = sg::pow(10000.0, -sg::arange(0, head_size, 2, options) / head_size);
  const Tensor angles = sg::arange(x.size(-2), options).unsqueeze(1) * speeds;
  const std::vector<Tensor> halves = x.chunk(2, -1);
  return sg::cat({halves[0] * cos(angles) - halves[1] * sin(angles),
                  halves[0] * sin(angles) + halves[1] * cos(angles)},
                 -1);
}

Tensor llama_block(const sg::StateDict& inputs) {
  const auto project = [&](const Tensor& x, const char* name) {
    return sg::linear(x, inputs.at(name));
  };
  const auto normalise = [&](const Tensor& x, const char* name) {
    return sg::rms_norm(x, {x.size(-1)}, inputs.at(name), 1e-5);
  };
  const auto heads = [&](const Tensor& x, const char* name) {
    return project(x, name).view({x.size(0), x.size(1), -1, head_size}).transpose(1, 2);
  };

  Tensor x = inputs.at("x");
  Tensor h = normalise(x, "attention_norm");
  const Tensor mixed =
      sg::scaled_dot_product_attention(rotate(heads(h, "query")), rotate(heads(h, "key")),
                                       heads(h, "value"), {.is_causal = true, .enable_gqa = true});
  x = x + project(mixed.transpose(1, 2).flatten(2), "out");
  h = normalise(x, "mlp_norm");
  return x + project(sg::silu(project(h, "gate")) * project(h, "up"), "down");
}

TEST(LlamaBlock, MatchesPyTorchForwardAndBackward) {
  const sg::StateDict fixture = sg::load_safetensors(support::fixture("llama_block.safetensors"));
  for (const sg::Device device : op_tests::devices()) {
    sg::StateDict inputs;
    for (const auto& [name, tensor] : fixture) {
      if (name.starts_with("input."))
        inputs[name.substr(6)] = tensor.to(device).detach().requires_grad_();
    }
    const Tensor output = llama_block(inputs);
    EXPECT_TRUE(support::close(output, fixture.at("output")));
    output.backward(fixture.at("output_grad").to(device));
    for (const auto& [name, input] : inputs)
      EXPECT_TRUE(support::close(input.grad(), fixture.at("grad." + name), 3e-5)) << name;
  }
}

}  // namespace
