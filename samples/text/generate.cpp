#include "text/generate.h"

#include <chrono>

namespace samples {

std::vector<std::int64_t> generate(const DistributedModel& model,
                                   const sg::dist::ProcessGroup& world,
                                   std::vector<std::int64_t> prompt,
                                   const GenerateOptions& options) {
  model.module().eval();
  const sg::Device device = model.module().parameters()[0].device();
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(options.seconds);
  for (std::int64_t count = 0; count < options.tokens; ++count) {
    const sg::Tensor recent = sg::from_data(prompt, {1, -1}).slice(1, -options.context).to(device);
    const sg::Tensor logits =
        model.infer(recent)[0][-1].slice(0, 0, options.vocab).to(sg::float32).to(sg::cpu);
    const sg::Tensor next = sg::multinomial(sg::softmax(logits / options.temperature, 0), 1);
    if (std::chrono::steady_clock::now() > deadline) next.fill_(-1);
    world.broadcast(next, 0);
    if (next.item() < 0) break;
    prompt.push_back(next.item<std::int64_t>());
  }
  return prompt;
}

}  // namespace samples
