#include "grading/checks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "model_device.h"

namespace {

using namespace course;
using Engine = ModelDevice::Engine;

void check_order() {
  ModelDevice device({{Engine::upload, {5}}, {Engine::kernel, {7}}});
  const Stream copies = device.new_stream();
  const Stream kernels = device.new_stream();
  const Buffer first = device.allocate();
  const Buffer second = device.allocate();
  device.upload(copies, 0, first);
  order_after(device, kernels, copies);
  device.upload(copies, 1, second);
  device.compute(kernels, first, device.allocate());
  // An order in the other direction would hold this upload back until the compute has finished.
  order_after(device, kernels, copies);
  device.upload(copies, 2, device.allocate());
  device.compute(kernels, second, device.allocate());
  device.upload(copies, 3, device.allocate());
  expect(device.makespan() == 20,
         fmt::format("the uploads should never wait, and end at tick 20; the device took {} ticks",
                     device.makespan()));
}

/// Checks the values and the buffers, and returns the ticks that it took.
int time_batches(int batches, int upload, int compute, int download) {
  ModelDevice device(
      {{Engine::upload, {upload}}, {Engine::kernel, {compute}}, {Engine::download, {download}}});
  process_batches(device, batches);
  for (int batch = 0; batch < batches; ++batch) {
    expect(device.downloaded().contains(batch),
           fmt::format("batch {} of {} was never downloaded", batch, batches));
    const std::string& result = device.downloaded().at(batch);
    expect(result == fmt::format("the result of batch {}", batch),
           fmt::format("for batch {} the host got {}", batch, result));
  }
  expect(device.pieces_of_work() == 3 * batches,
         fmt::format("{} batches took {} uploads, computes and downloads", batches,
                     device.pieces_of_work()));
  expect(device.buffers() <= 4,
         fmt::format("{} batches took {} buffers, and four are enough", batches, device.buffers()));
  return device.makespan();
}

void check_batches() {
  struct Ticks {
    int upload, compute, download;
  };
  for (const int batches : {8, 5, 2, 1, 0})
    for (const auto& [upload, compute, download] :
         {Ticks{4, 4, 4}, {2, 7, 3}, {7, 2, 3}, {2, 3, 7}}) {
      const int ticks = time_batches(batches, upload, compute, download);
      const int slowest = std::max({upload, compute, download});
      const int best = batches == 0 ? 0 : upload + compute + download + (batches - 1) * slowest;
      expect(ticks <= best,
             fmt::format("{} batches with stages of {}, {} and {} ticks took {}, and can take {}: "
                         "some work waits longer than it must",
                         batches, upload, compute, download, ticks, best));
    }
}

struct Layers {
  std::vector<int> gather;  // the ticks of each layer
  std::vector<int> apply;

  /// Checks the value and the buffers, and returns the ticks that it took.
  int time(int depth) const {
    ModelDevice device({{Engine::network, gather}, {Engine::kernel, apply}});
    const Buffer x = device.allocate();
    std::string expected = device.contents(x) = "x";
    const int count = static_cast<int>(gather.size());
    run_layers(device, x, count, depth);
    for (int layer = 0; layer < count; ++layer) expected += fmt::format(" -> layer {}", layer);
    expect(device.contents(x) == expected, fmt::format("with depth {}, x became {}, and not {}",
                                                       depth, device.contents(x), expected));
    expect(device.pieces_of_work() == 2 * count,
           fmt::format("{} layers took {} gathers and applies", count, device.pieces_of_work()));
    expect(device.buffers() - 1 <= depth + 1,
           fmt::format("with depth {} you allocated {} buffers", depth, device.buffers() - 1));
    return device.makespan();
  }

  /// The handout's recurrence.
  int best_time(int depth) const {
    std::vector<int> applied(depth + 1, 0);
    int gathered = 0;
    for (std::size_t i = 0; i < gather.size(); ++i) {
      gathered = std::max(gathered, applied[i]) + gather[i];
      applied.push_back(std::max(gathered, applied.back()) + apply[i]);
    }
    return applied.back();
  }
};

Layers even_layers() { return {.gather = std::vector(8, 3), .apply = std::vector(8, 4)}; }
Layers uneven_layers() { return {.gather = {1, 1, 1, 9, 1, 1, 1, 9}, .apply = std::vector(8, 4)}; }

void check_prefetch() {
  for (const Layers& layers : {even_layers(), uneven_layers(), Layers{{2}, {3}},
                               Layers{{5, 5, 5, 5, 5}, {20, 1, 1, 1, 2}}})
    for (const int depth : {1, 0, 2, 3, 9}) {
      const int ticks = layers.time(depth);
      expect(ticks <= layers.best_time(depth),
             fmt::format("{} layers with depth {} took {} ticks, and can take {}: some work waits "
                         "longer than it must",
                         layers.gather.size(), depth, ticks, layers.best_time(depth)));
    }
}

/// What this rank's sharded_forward has done so far.
struct Watch {
  struct Started {
    const float* begin;
    const float* end;
    bool awaited = false;
  };
  std::vector<Started> gathers;
  int applied = 0;
  std::int64_t most_bytes_while_computing = 0;

  int layers = 0;
  int depth = 0;
  std::chrono::milliseconds layer_time{0};

  /// The layer whose gather may still be writing to that tensor's memory, or -1.
  int writer_of(const Tensor& tensor) const {
    const float* begin = tensor.data_ptr<float>();
    const auto found = std::ranges::find_if(gathers, [&](const Started& other) {
      return !other.awaited && begin < other.end && other.begin < begin + tensor.numel();
    });
    return found == gathers.end() ? -1 : static_cast<int>(found - gathers.begin());
  }
};
thread_local Watch watch;

Tensor layer_output(const Tensor& x, const Tensor& weights) {
  return sg::tanh(sg::linear(x, weights.view({-1, x.size(1)})) * 0.2);
}

/// Returns the milliseconds that it took.
double run_sharded(const std::vector<std::int64_t>& widths, int depth, const ProcessGroup& world,
                   std::chrono::milliseconds layer_time = {}) {
  const int layers = static_cast<int>(widths.size()) - 1;
  const Tensor x = pattern({2, widths[0]});
  Tensor expected = x;
  Tensors shards;
  std::int64_t largest = 0;
  for (int layer = 0; layer < layers; ++layer) {
    const Tensor weights = pattern({widths[layer] * widths[layer + 1]}, layer);
    expected = layer_output(expected, weights);
    shards.push_back(weights.view({world.size(), -1})[world.rank()].clone());
    largest = std::max(largest, 4 * weights.numel());
  }
  const Tensor original = sg::cat({x.flatten(), sg::cat(shards)});

  watch = {.layers = layers, .depth = depth, .layer_time = layer_time};
  world.barrier();
  sg::reset_peak_memory_stats();
  const std::int64_t held = sg::memory_stats().live_bytes;
  const auto began = std::chrono::steady_clock::now();
  const Tensor output = sharded_forward(x, shards, depth, world);
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - began;
  const std::int64_t peak = sg::memory_stats().peak_bytes - held;

  const std::string test =
      fmt::format("{} layers with depth {} on {} ranks", layers, depth, world.size());
  expect_close(output, expected, "the output of " + test);
  expect(watch.applied == layers && std::ssize(watch.gathers) == layers,
         fmt::format("{} took {} gathers and {} calls of apply_layer", test, watch.gathers.size(),
                     watch.applied));
  expect_close(sg::cat({x.flatten(), sg::cat(shards)}), original,
               "x or a shard, which you must leave unchanged,", 0);
  // The activations are far smaller than half a layer.
  const double while_computing = 1.0 * (watch.most_bytes_while_computing - held) / largest;
  expect(while_computing < depth + 1.5 && peak < (depth + 2.5) * largest,
         fmt::format("for {}, you held {:.0f} layers' weights while computing and {:.0f} at most; "
                     "{} are enough",
                     test, while_computing, 1.0 * peak / largest, depth + 1));
  return took.count();
}

void check_collectives() {
  for (const int ranks : {1, 2, 3, 5})
    on_ranks(ranks, [](ProcessGroup& world) {
      for (const int depth : {1, 0, 2, 9}) {
        run_sharded(std::vector<std::int64_t>(7, 60), depth, world);
        run_sharded({30, 60, 90, 45, 30}, depth, world);
        run_sharded({60, 60}, depth, world);
      }
    });
}

void measure() {
  fmt::print("Ticks for 8 batches whose upload, compute and download take 2, 7 and 3: {}\n\n",
             time_batches(8, 2, 7, 3));
  fmt::print("8 layers: ticks on the model, and milliseconds on 2 ranks over a simulated link\n");
  fmt::print("depth   even gathers   uneven gathers   real collectives\n");
  on_ranks(2, [](ProcessGroup& world) {
    // An all-gather takes two rounds of messages, since the ranks first compare their calls.
    world.configure({.simulated_link = sg::dist::Link{.latency_seconds = 0.0015}});
    for (const int depth : {0, 1, 2, 3}) {
      const double milliseconds =
          run_sharded(std::vector<std::int64_t>(9, 60), depth, world, std::chrono::milliseconds(4));
      if (world.rank() != 0) continue;
      fmt::print("{:5}{:15}{:17}{:19.0f}\n", depth, even_layers().time(depth),
                 uneven_layers().time(depth), milliseconds);
    }
  });
}

}  // namespace

Gather start_gather(const Tensor& whole, const Tensor& shard, const ProcessGroup& world) {
  const int number = static_cast<int>(watch.gathers.size());
  expect(watch.writer_of(whole) < 0,
         fmt::format("the gather of layer {} goes to the memory of layer {}'s, which is under way",
                     number, watch.writer_of(whole)));
  const float* begin = whole.data_ptr<float>();
  watch.gathers.push_back({.begin = begin, .end = begin + whole.numel()});
  return {world.all_gather_async(whole, shard), number};
}

void Gather::wait() {
  work_.wait();
  if (number_ < 0) return;
  watch.gathers.at(number_).awaited = true;
  const int started = static_cast<int>(watch.gathers.size());
  expect(started >= std::min(watch.layers, number_ + watch.depth + 1),
         fmt::format("too little overlap: with depth {}, start the gather of layer {} before you "
                     "wait for that of layer {}",
                     watch.depth, started, number_));
  expect(watch.applied >= number_,
         fmt::format("too little overlap: you wait for the gather of layer {} before layer {} has "
                     "computed",
                     number_, watch.applied));
}

Tensor apply_layer(const Tensor& x, const Tensor& weights) {
  const int layer = watch.applied++;
  const int started = static_cast<int>(watch.gathers.size());
  expect(layer < started && watch.gathers[layer].awaited,
         fmt::format("layer {} computes before its gather has been waited for", layer));
  expect(watch.writer_of(weights) < 0,
         fmt::format("layer {} computes while the gather of layer {} overwrites its weights", layer,
                     watch.writer_of(weights)));
  watch.most_bytes_while_computing =
      std::max(watch.most_bytes_while_computing, sg::memory_stats().live_bytes);
  // Sleeping stands in for a long computation, and takes as long on any processor.
  std::this_thread::sleep_for(watch.layer_time);
  return layer_output(x, weights);
}

int main(int argc, char** argv) {
  return run_lesson(argc, argv,
                    {{"order", check_order},
                     {"batches", check_batches},
                     {"prefetch", check_prefetch},
                     {"collectives", check_collectives}},
                    measure);
}
