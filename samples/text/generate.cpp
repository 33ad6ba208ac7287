#include "text/generate.h"

#include <chrono>

namespace samples {

static sg::Tensor choose(const sg::Tensor& logits, const GenerateOptions& options) {
  if (options.temperature == 0) return sg::argmax(logits, 0).view({1});
  const auto draw = [&](const sg::Tensor& among) {
    return sg::multinomial(
        sg::softmax((among - sg::max(among)).to(sg::float64) / options.temperature, 0), 1);
  };
  if (options.top_k == 0 || options.top_k >= logits.numel()) return draw(logits);
  const auto [values, ids] = sg::topk(logits, options.top_k);
  return sg::index_select(ids, 0, draw(values));
}

std::vector<std::int64_t> generate(const sg::training::Distributed<Gpt>& model,
                                   std::vector<std::int64_t> prompt,
                                   const GenerateOptions& options) {
  const sg::NoGrad no_grad;
  model->eval();
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(options.seconds);
  for (std::int64_t count = 0; count < options.tokens; ++count) {
    const sg::Tensor recent =
        sg::from_data(prompt, {1, -1}).slice(1, -options.context).to(model.device());
    const sg::Tensor logits =
        model(recent)[0][-1].slice(0, 0, options.vocab).to(sg::float32).to(sg::cpu);
    const sg::Tensor next = choose(logits, options);
    if (std::chrono::steady_clock::now() > deadline) next.fill_(-1);
    model.world().broadcast(next, 0);
    if (next.item() < 0) break;
    prompt.push_back(next.item<std::int64_t>());
  }
  return prompt;
}

}  // namespace samples
