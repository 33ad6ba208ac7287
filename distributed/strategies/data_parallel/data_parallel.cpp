#include "shardgrad/distributed/strategies/data_parallel/data_parallel.h"

#include <algorithm>
#include <set>

#include "shardgrad/autograd/ops/elementwise.h"
#include "shardgrad/autograd/ops/indexing.h"
#include "shardgrad/autograd/ops/reductions.h"
#include "shardgrad/autograd/tensor_impl.h"
#include "shardgrad/autograd/workers.h"
#include "shardgrad/core/cuda.h"
#include "shardgrad/core/random.h"
#include "shardgrad/core/stream.h"
#include "shardgrad/distributed/data/share.h"
#include "shardgrad/kernels/threads.h"
#include "shardgrad/nn/cross_sample.h"

// DataParallel. Start at `Replicas::scatter_and_gather`, which takes the place of each call of the
// model. There is no code for backward: the copies of the weights and the joining of the outputs
// are differentiable ops, so autograd brings the gradients back to the model.
namespace shardgrad::detail {
namespace {

nn::NamedTensors state_of(const nn::Module& model) {
  nn::NamedTensors state = model.named_parameters();
  for (auto& buffer : model.named_buffers()) state.push_back(std::move(buffer));
  return state;
}

/// The model and all modules below it, each before its children.
std::vector<nn::Module*> modules_of(nn::Module& model) {
  std::vector<nn::Module*> modules;
  model.apply([&](nn::Module& module) { modules.push_back(&module); });
  std::ranges::reverse(modules);
  return modules;
}

/// A generator that draws, for the rows in `share`, the numbers that one device would draw for
/// those rows of the whole `batch`.
Generator generator_for(Generator generator, Share share, std::int64_t batch) {
  BatchPosition& position = *generator.batch.position;
  // If each sample has several rows, as after flattening, positions count rows from here on.
  if (batch % position.samples == 0) position.first_sample *= batch / position.samples;
  position.first_sample += share.first;
  position.samples = std::max<std::int64_t>(share.count, 1);
  return generator;
}

/// Joins the replicas' outputs. Scalars are means, so each is weighted by its share of the batch.
Tensor joined(const std::vector<Tensor>& parts, const std::vector<Share>& shares) {
  if (parts.size() == 1) return parts[0];
  if (parts[0].dim() > 0) return cat(parts);
  std::vector<Tensor> weighted;
  weighted.reserve(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i)
    weighted.push_back(parts[i] * shares[i].fraction_of(shares.back().end()));
  return sum(stack(weighted));
}

/// A copy of the model on one device, with the thread that runs it.
class Replica {
 public:
  Replica(nn::Module& own, Device own_device) : module(own), device(own_device) {
    module.to(device);
  }

  /// Makes this replica's parameters differentiable copies of the model's, so that backward adds
  /// their gradients to the model's. It also copies the buffers, and each module's train or eval
  /// mode.
  void imitate(nn::Module& model) const {
    const nn::NamedTensors originals = state_of(model);
    const nn::NamedTensors own = state_of(module);
    const auto shape = [](const auto& named) {
      return std::pair(named.first, named.second.shape());
    };
    check(std::ranges::equal(originals, own, {}, shape, shape),
          "DataParallel: the factory made different models, or the model has changed since");
    for (std::size_t i = 0; i < own.size(); ++i) {
      const Tensor& original = originals[i].second;
      const Tensor copy = original.device() == device ? original.clone() : original.to(device);
      array_of(copy).storage().classify(MemoryKind::weights);
      impl_of(own[i].second) = std::move(impl_of(copy));
    }
    const std::vector<nn::Module*> modes = modules_of(model);
    const std::vector<nn::Module*> own_modules = modules_of(module);
    for (std::size_t i = 0; i < modes.size(); ++i) own_modules[i]->train(modes[i]->training());
  }

  /// A worker that runs tasks on this replica's thread, with the caller's modes, trace and
  /// allocator.
  Worker worker(int threads, int lane) const {
    return {[thread = thread_, device = device, threads, lane](std::function<void()> task) {
      return thread->submit([task = std::move(task), threads, callers = modes(),
                             tf32 = cuda::allow_tf32(), traced = Tracing{tracing.recorder, lane},
                             allocator = Allocator::current(device)] {
        const Scoped same_modes(modes(), callers);
        const Scoped same_trace(tracing, traced);
        Allocator::adopt(allocator);
        cuda::set_allow_tf32(tf32);
        set_num_threads(threads);
        task();
      });
    }};
  }

  nn::Module& module;
  Device device;

 private:
  std::shared_ptr<Stream> thread_ = std::make_shared<Stream>();  // a graph may outlive the model
};

/// A model and its copies on the other devices. The model owns this object.
class Replicas {
 public:
  Replicas(nn::Module& model, Device device) : model_(model) {
    replicas_.push_back(std::make_unique<Replica>(model, device));
    model.apply([&](const nn::Module& module) {
      for (const auto& [name, child] : module.named_children()) children_.push_back(child);
    });
  }

  void add(std::shared_ptr<nn::Module> copy, Device device);
  std::vector<Tensor> scatter_and_gather(const std::vector<Tensor>& inputs,
                                         const nn::CallSettings::CallReplica& forward) const;

 private:
  void check_children() const;

  nn::Module& model_;
  std::vector<std::shared_ptr<nn::Module>> children_;  // at all depths, when the copies were made
  std::vector<std::shared_ptr<nn::Module>> copies_;
  std::vector<std::unique_ptr<Replica>> replicas_;
};

void Replicas::add(std::shared_ptr<nn::Module> copy, Device device) {
  check(copy.get() != &model_, "DataParallel: the factory must make a new model each time");
  const std::vector<nn::Module*> originals = modules_of(model_);
  const std::vector<nn::Module*> own = modules_of(*copy);
  check(own.size() == originals.size(), "DataParallel: the factory made different models");
  std::set<const nn::Module*> seen;  // a module may have several parents
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i] != originals[i] && seen.insert(own[i]).second)
      originals[i]->share_later_hooks_with(*own[i]);
  }
  for (nn::Module* each : {&model_, copy.get()}) {
    for (nn::CrossSampleModule* module : nn::cross_sample_modules(*each)) {
      module->connect([](const Tensor& /*tensor*/, const std::string& label) {
        fail(
            "DataParallel: {} would cover one replica's samples only; use DDP, or GroupNorm in "
            "place of BatchNorm",
            label);
      });
    }
  }
  replicas_.push_back(std::make_unique<Replica>(*copies_.emplace_back(std::move(copy)), device));
}

void Replicas::check_children() const {
  std::size_t next = 0;
  model_.apply([&](const nn::Module& module) {
    for (const auto& [name, child] : module.named_children()) {
      check(
          copies_.empty() || (next < children_.size() && children_[next] == child),
          "DataParallel: module {} was added or replaced after the replicas were made; do that in "
          "the factory",
          child->path());
      ++next;
    }
  });
}

std::vector<Tensor> Replicas::scatter_and_gather(
    const std::vector<Tensor>& inputs, const nn::CallSettings::CallReplica& forward) const {
  check(!inputs.empty() && inputs[0].dim() > 0,
        "DataParallel: the first tensor argument needs a dimension of samples");
  check_children();
  const std::int64_t batch = inputs[0].size(0);
  const std::int64_t active = std::clamp<std::int64_t>(batch, 1, std::ssize(replicas_));

  Generator& callers = Generator::current();
  const Scoped in_a_batch(callers.batch.position, callers.batch.position
                                                      ? callers.batch.position
                                                      : BatchPosition{callers.draw({}).key});
  std::vector<Share> shares;
  std::vector<Generator> generators;
  std::vector<std::vector<Tensor>> own_inputs(active);
  for (std::int64_t i = 0; i < active; ++i) {
    const Share share = shares.emplace_back(Share::equal(batch, i, active));
    generators.push_back(generator_for(callers, share, batch));
    if (i > 0) replicas_[i]->imitate(model_);
    for (const Tensor& input : inputs) {
      const bool divided = input.dim() > 0 && input.size(0) == batch;
      own_inputs[i].push_back(
          (divided ? input.slice(0, share.first, share.end()) : input).to(replicas_[i]->device));
    }
  }

  std::vector<std::vector<Tensor>> outputs(active);
  std::vector<std::exception_ptr> failures(active);
  std::vector<Event> running;
  const bool in_turn = modes().pack != nullptr;  // saved-tensor hooks expect a fixed order
  for (std::int64_t i = 0; i < active; ++i) {
    const Worker worker =
        replicas_[i]->worker(std::max<int>(get_num_threads() / active, 1), static_cast<int>(i));
    const auto task = [&, i, own = std::make_shared<const Worker>(in_turn ? Worker() : worker)] {
      const Scoped identity(Worker::current(), own);
      Generator::current() = generators[i];
      try {
        outputs[i] = forward(replicas_[i]->module, own_inputs[i]);
      } catch (...) {
        failures[i] = std::current_exception();
      }
      generators[i] = Generator::current();
    };
    running.push_back(worker.start(task));
    if (in_turn) running.back().wait();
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
    for (const auto& own : outputs) parts.push_back(own[k].to(replicas_[0]->device));
    outputs[0][k] = joined(parts, shares);
  }
  return outputs[0];
}

}  // namespace

std::shared_ptr<nn::Module> make_replicated(
    const std::function<std::shared_ptr<nn::Module>()>& factory,
    const std::vector<Device>& devices) {
  check(!devices.empty(), "DataParallel: needs at least one device");
  std::shared_ptr<nn::Module> model = factory();
  const auto replicas = std::make_shared<Replicas>(*model, devices[0]);
  // Making the copies draws random numbers. The generator is put back afterwards, so that later
  // draws do not depend on the number of replicas.
  const Scoped unchanged(Generator::current(), Generator(Generator::current()));
  for (std::size_t i = 1; i < devices.size(); ++i) replicas->add(factory(), devices[i]);
  model->call_settings()->replicate = std::bind_front(&Replicas::scatter_and_gather, replicas);
  return model;
}

}  // namespace shardgrad::detail
