// Learns a sine with FSDP. Start it alone, with SHARDGRAD_RANKS=2, or under any launcher.

#include <shardgrad/shardgrad.h>

#include <iostream>

namespace sg = shardgrad;
namespace nn = sg::nn;

int main() {
  return sg::dist::run([](sg::dist::ProcessGroup& world) {
    const sg::Tensor points = sg::arange(-3.0, 3.0, 0.01).unsqueeze(1);
    const sg::dist::FSDP model(
        nn::make<nn::Sequential>(nn::make<nn::Linear>(1, 32), nn::make<nn::Tanh>(),
                                 nn::make<nn::Linear>(32, 1)),
        world);
    sg::optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});
    sg::dist::DataLoader loader({points, sg::sin(points)}, world,
                                {.global_batch = 50, .shuffle = true});

    for (int epoch = 0; epoch < 50; ++epoch) {
      for (const auto& [x, y, weight] : loader) {
        optimizer.zero_grad();
        (sg::mse_loss(model(x), y) * weight).backward();
        optimizer.step();
      }
    }
    const double loss = sg::mse_loss(model(points), sg::sin(points)).item();
    if (world.rank() == 0) std::cout << "loss " << loss << " on " << world.size() << " ranks\n";
  });
}
