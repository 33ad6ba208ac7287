#include "shardgrad/distributed/strategies/data_parallel/data_parallel.h"

#include <algorithm>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/data/share.h"
#include "shardgrad/kernels/threads.h"

namespace shardgrad::detail {
namespace {

nn::NamedTensors state_of(const nn::Module& model) {
  nn::NamedTensors state = model.named_parameters();
  for (auto& buffer : model.named_buffers()) state.push_back(std::move(buffer));
  return state;
}

void copy_modes(const nn::Module& from, nn::Module& to) {
  to.train(from.training());
  for (std::size_t i = 0; i < from.named_children().size(); ++i)
    copy_modes(*from.named_children()[i].second, *to.named_children().at(i).second);
}

/// Draws for `share` of `batch` rows what one device would draw for those rows.
Generator generator_for(Generator generator, Share share, std::int64_t batch) {
  BatchPosition& position = *generator.batch.position;
  // With several rows to a sample, as after flattening, rows count as samples.
  if (batch % position.samples == 0) position.first_sample *= batch / position.samples;
  position.first_sample += share.first;
  position.samples = std::max<std::int64_t>(share.count, 1);
  return generator;
}

Tensor joined(const std::vector<Tensor>& parts, const std::vector<Share>& shares) {
  if (parts.size() == 1) return parts[0];
  if (parts[0].dim() > 0) return cat(parts);
  std::vector<Tensor> weighted;
  weighted.reserve(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i)
    weighted.push_back(parts[i] * shares[i].fraction_of(shares.back().end()));
  return sum(stack(weighted));
}

}  // namespace

class Replicas::Replica {
 public:
  Replica(std::shared_ptr<nn::Module> own, Device own_device)
      : module(std::move(own)), device(own_device) {
    module->to(device);
  }

  /// Its parameters become differentiable copies of the model's, so backward needs nothing special.
  void imitate(const nn::Module& model) const {
    const nn::NamedTensors originals = state_of(model);
    const nn::NamedTensors own = state_of(*module);
    const auto shape = [](const auto& named) {
      return std::pair(named.first, named.second.shape());
    };
    check(std::ranges::equal(originals, own, {}, shape, shape),
          "DataParallel: the factory made different models");
    for (std::size_t i = 0; i < own.size(); ++i) {
      const Tensor& original = originals[i].second;
      const Tensor copy = original.device() == device ? original.clone() : original.to(device);
      array_of(copy).storage().classify(MemoryKind::weights);
      impl_of(own[i].second) = std::move(impl_of(copy));
    }
    copy_modes(model, *module);
  }

  /// Runs `task` on this replica's thread, in the caller's modes and on its account.
  Event start(std::function<void()> task, int threads, int lane) {
    return thread_.submit([task = std::move(task), threads, callers = modes(),
                           tf32 = cuda::allow_tf32(), traced = Tracing{tracing.recorder, lane},
                           allocator = Allocator::current(device)] {
      const Scoped same_modes(modes(), callers);
      const Scoped same_trace(tracing, traced);
      Allocator::adopt(allocator);
      cuda::set_allow_tf32(tf32);
      set_num_threads(threads);
      task();
    });
  }

  std::shared_ptr<nn::Module> module;
  Device device;

 private:
  Stream thread_;
};

Replicas::Replicas(const std::function<std::shared_ptr<nn::Module>()>& factory,
                   const std::vector<Device>& devices) {
  check(!devices.empty(), "DataParallel: needs at least one device");
  replicas_.push_back(std::make_unique<Replica>(factory(), devices[0]));
  // What is initialised later must not depend on the number of replicas.
  const Scoped unchanged(Generator::current(), Generator(Generator::current()));
  for (std::size_t i = 1; i < devices.size(); ++i) {
    const std::shared_ptr<nn::Module> module = factory();
    check(module != first(), "DataParallel: the factory must make a new model each time");
    replicas_.push_back(std::make_unique<Replica>(module, devices[i]));
  }
}

Replicas::~Replicas() = default;

const std::shared_ptr<nn::Module>& Replicas::first() const { return replicas_[0]->module; }

void Replicas::scatter_and_gather(const std::vector<TensorSlots>& inputs, const Forward& forward) {
  check(!inputs[0].empty() && inputs[0][0]->dim() > 0,
        "DataParallel: the first tensor argument needs a dimension of samples");
  const std::int64_t batch = inputs[0][0]->size(0);
  const std::int64_t active = std::clamp<std::int64_t>(batch, 1, std::ssize(replicas_));

  Generator& callers = Generator::current();
  const Scoped in_a_batch(callers.batch.position, callers.batch.position
                                                      ? callers.batch.position
                                                      : BatchPosition{callers.draw({}).key});
  std::vector<Share> shares;
  std::vector<Generator> generators;
  for (std::int64_t i = 0; i < active; ++i) {
    const Share share = shares.emplace_back(Share::equal(batch, i, active));
    generators.push_back(generator_for(callers, share, batch));
    if (i > 0) replicas_[i]->imitate(*first());
    for (Tensor* input : inputs[i]) {
      const bool divided = input->dim() > 0 && input->size(0) == batch;
      *input =
          (divided ? input->slice(0, share.first, share.end()) : *input).to(replicas_[i]->device);
    }
  }

  std::vector<TensorSlots> outputs(active);
  std::vector<std::exception_ptr> failures(active);
  std::vector<Event> running;
  for (std::int64_t i = 0; i < active; ++i) {
    const auto task = [&, i] {
      Generator::current() = generators[i];
      try {
        outputs[i] = forward(i, replicas_[i]->module);
      } catch (...) {
        failures[i] = std::current_exception();
      }
      generators[i] = Generator::current();
    };
    running.push_back(replicas_[i]->start(task, std::max<int>(get_num_threads() / active, 1),
                                          static_cast<int>(i)));
    if (modes().pack != nullptr) running.back().wait();  // saved-tensor hooks expect one order
  }
  for (const Event& event : running) event.wait();
  for (std::int64_t i = 0; i < active; ++i) {
    if (failures[i]) std::rethrow_exception(failures[i]);
    check(outputs[i].size() == outputs[0].size(),
          "DataParallel: replica {} returned {} tensors, and the first {}", i, outputs[i].size(),
          outputs[0].size());
  }
  callers.batch.draws_by_module = generators[0].batch.draws_by_module;

  for (std::size_t k = 0; k < outputs[0].size(); ++k) {
    std::vector<Tensor> parts;
    parts.reserve(active);
    for (const TensorSlots& own : outputs) parts.push_back(own[k]->to(replicas_[0]->device));
    *outputs[0][k] = joined(parts, shares);
  }
}

}  // namespace shardgrad::detail
