// The handout is docs/course/13_streams.md, and streams.h says what each function must do.

#include "streams.h"

#include <algorithm>
#include <array>

void order_after(Device& device, Stream later, Stream earlier) {
  // BEGIN SOLUTION
  device.wait(later, device.record(earlier));
  // END SOLUTION
}

void process_batches(Device& device, int batches) {
  // BEGIN SOLUTION
  struct Slot {
    Buffer input, output;
    Event computed, downloaded;
  };
  std::array<Slot, 2> slots;
  for (Slot& slot : slots) slot = {.input = device.allocate(), .output = device.allocate()};
  const Stream uploads = device.new_stream();
  const Stream kernels = device.new_stream();
  const Stream downloads = device.new_stream();

  for (int batch = 0; batch < batches; ++batch) {
    Slot& slot = slots[batch % 2];
    device.wait(uploads, slot.computed);
    device.upload(uploads, batch, slot.input);

    order_after(device, kernels, uploads);
    device.wait(kernels, slot.downloaded);
    device.compute(kernels, slot.input, slot.output);
    slot.computed = device.record(kernels);

    device.wait(downloads, slot.computed);
    device.download(downloads, slot.output, batch);
    slot.downloaded = device.record(downloads);
  }
  // END SOLUTION
}

void run_layers(Device& device, Buffer x, int layers, int depth) {
  // BEGIN SOLUTION
  struct Slot {
    Buffer weights;
    Event applied;
  };
  std::vector<Slot> slots(depth + 1);
  for (Slot& slot : slots) slot.weights = device.allocate();
  const Stream gathers = device.new_stream();
  const Stream kernels = device.new_stream();

  // The host never waits, so the gathers run ahead by themselves, as far as free buffers let them.
  for (int layer = 0; layer < layers; ++layer) {
    Slot& slot = slots[layer % slots.size()];
    device.wait(gathers, slot.applied);
    device.gather(gathers, layer, slot.weights);
    order_after(device, kernels, gathers);
    device.apply(kernels, slot.weights, x);
    slot.applied = device.record(kernels);
  }
  // END SOLUTION
}

Tensor sharded_forward(const Tensor& x, const Tensors& shards, int depth,
                       const ProcessGroup& world) {
  // BEGIN SOLUTION
  const int layers = static_cast<int>(shards.size());
  Tensors weights(layers);
  std::vector<Gather> gathers(layers);
  int started = 0;
  Tensor output = x;
  for (int layer = 0; layer < layers; ++layer) {
    for (; started < std::min(layers, layer + depth + 1); ++started) {
      weights[started] = sg::empty({shards[started].numel() * world.size()});
      gathers[started] = start_gather(weights[started], shards[started], world);
    }
    gathers[layer].wait();
    output = apply_layer(output, weights[layer]);
    weights[layer] = Tensor();
  }
  return output;
  // END SOLUTION
}
