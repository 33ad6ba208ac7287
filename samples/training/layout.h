#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "training/command_line.h"
#include "training/distributed_model.h"
#include "training/require.h"

namespace samples {

/// Where and in which precision a model trains. None of it changes the result, apart from rounding.
struct Layout {
  std::string strategy;
  std::string backend;
  std::string device;
  std::string precision = "fp32";
  bool tf32 = false;
  std::int64_t ranks = 0;
  std::int64_t shard_size = 0;
  std::int64_t tp = 1;
  std::int64_t pp = 1;
  std::string schedule = "1f1b";
  double bucket_mb = 25;
  std::int64_t threads = 0;
  double link_speed = 0;
  double link_latency = 0;
  double timeout = 600;

  void add_to(CommandLine& flags);

  /// Runs `body` on every rank, and returns an exit status.
  int run(const std::function<void(sg::dist::ProcessGroup&)>& body) const;

  /// The dtype of matrix products.
  sg::DType dtype() const;
  /// Several only with DataParallel.
  std::vector<sg::Device> devices_for(const sg::dist::ProcessGroup& world) const;
  sg::Device device_for(const sg::dist::ProcessGroup& world) const { return devices_for(world)[0]; }
  std::string strategy_for(const sg::dist::ProcessGroup& world) const;
  std::string describe(const sg::dist::ProcessGroup& world) const;

  template <class Model, class Config>
  DistributedModel distribute(const Config& config, const sg::dist::ProcessGroup& world) const {
    namespace dist = sg::dist;
    const auto make = [&] { return sg::nn::make<Model>(config); };
    const std::string chosen = strategy_for(world);
    const dist::Mesh mesh = mesh_for(world);
    dist::Pipeline pipeline(mesh["pp"], device_for(world),
                            schedule == "gpipe" ? dist::PipelineSchedule::gpipe
                                                : dist::PipelineSchedule::one_forward_one_backward);
    if (chosen == "dp") return {dist::DataParallel(make, devices_for(world)), mesh, pipeline};

    const sg::nn::Handle<Model> model = make();
    model->to(device_for(world));
    if constexpr (Splittable<Model>) {
      dist::parallelize(*model, mesh["tp"], Model::tensor_plan());
      pipeline.partition(*model, Model::pipeline_plan());
    } else {
      require(tp * pp == 1, "this model has no plan for --tp or --pp");
    }
    if (chosen == "single") return {dist::Parallel(model), mesh, pipeline};
    if (chosen == "ddp")
      return {dist::DDP(model, mesh["dp"], {.bucket_cap_mb = bucket_mb}), mesh, pipeline};
    return {dist::FSDP(model, mesh["dp"], sharding()), mesh, pipeline};
  }

 private:
  sg::dist::Mesh mesh_for(const sg::dist::ProcessGroup& world) const;
  sg::dist::FSDPOptions sharding() const;
};

}  // namespace samples
