#include "shardgrad/optim/offload.h"

#include "shardgrad/autograd/engine.h"
#include "shardgrad/autograd/sharding.h"

namespace shardgrad::detail {
namespace {

/// Keeps a gradient's memory from being reused while another stream reads it.
struct DownloadInProgress {
  DownloadInProgress(Array gradient, std::shared_ptr<Downloads> lane)
      : source(std::move(gradient)), downloads(std::move(lane)) {}
  DownloadInProgress(const DownloadInProgress&) = delete;
  DownloadInProgress& operator=(const DownloadInProgress&) = delete;
  ~DownloadInProgress() { downloads->hold_back_card(); }

  Array source;
  std::shared_ptr<Downloads> downloads;
};

}  // namespace

bool Offload::Stamp::fits(const Array& array, std::uint64_t its_version) const {
  // A write through a raw pointer does not change the version, so exposed memory never fits.
  return storage.lock().get() == &array.storage() && version == its_version &&
         !array.storage().exposed();
}

Offload::~Offload() {
  for (const auto& [identity, copies] : copies_) copies.hook.remove();
}

std::shared_ptr<Offload> Offload::of(const Tensor& parameter) {
  const auto& node = impl_of(parameter).origin.node;
  return node && node->leaf ? node->leaf->offload.lock() : nullptr;
}

void Offload::add(const std::vector<Tensor>& parameters) {
  std::vector<std::pair<Copies*, std::int64_t>> places;  // in one buffer of pinned memory
  std::int64_t bytes = 0;
  for (const Tensor& parameter : parameters) {
    if (parameter.device().type != DeviceType::cuda) continue;
    check(of(parameter) == nullptr,
          "offload: another optimizer has offloaded a parameter of shape {}", parameter.shape());
    leaf_of("offload", parameter).offload = weak_from_this();
    Copies& copies = copies_[sharding::identity(parameter)];
    copies.parameter = parameter;
    const bool on_same_card =
        places.empty() || places[0].first->parameter.device() == parameter.device();
    if (!parameter.requires_grad() || local_value(parameter).numel() == 0 || !on_same_card)
      continue;
    places.emplace_back(&copies, bytes);
    bytes += round_up(local_value(parameter).nbytes(), Allocator::alignment);
  }
  if (!built_with_cuda || places.empty()) return;

  std::shared_ptr<Downloads> downloads;
  if constexpr (built_with_cuda)
    downloads = Downloads::open(places[0].first->parameter.device(), bytes);
  for (const auto& [copies, offset] : places) {
    const Array& local = local_value(copies->parameter);
    copies->downloads = downloads;
    copies->grad = Array::released(local.shape(), local.dtype(), cpu, {},
                                   {downloads, downloads->buffer() + offset});
    copies->grad.storage().acquire();
    copies->hook = copies->parameter.register_post_accumulate_grad_hook(
        [this, own = copies] { start_download(own->parameter); });
  }
}

bool Offload::has(const Tensor& parameter) const {
  return copies_.contains(sharding::identity(parameter));
}

Offload::Copies& Offload::copies_of(const Tensor& parameter) {
  return copies_.at(sharding::identity(parameter));
}

bool Offload::has_current_gradient(const Copies& copies) {
  const Array& grad = local_grad(copies.parameter);
  return grad.defined() && copies.grad_stamp.fits(grad, grad.storage().version());
}

void Offload::start_download(const Tensor& parameter) {
  Copies& copies = copies_of(parameter);
  if (!copies.under_way.expired() && has_current_gradient(copies)) return;
  copies.grad_stamp = {};
  const Array& grad = local_grad(parameter);
  if ((calls_ && !calls_->sync) || !copies.downloads || !grad.defined() || !grad.is_contiguous() ||
      grad.shape() != copies.grad.shape() || grad.dtype() != copies.grad.dtype())
    return;
  const auto in_progress = std::make_shared<DownloadInProgress>(grad, copies.downloads);
  autograd::on_backward_end([in_progress] {});  // holds it until backward ends or throws
  copies.wait = copies.downloads->start(grad.bytes(), copies.grad.bytes().data());
  copies.grad_stamp = {grad.weak_storage(), grad.storage().version()};
  copies.factors.clear();
  copies.under_way = in_progress;
}

void Offload::note_scaling(const Tensor& parameter, const Tensor& factor) {
  Copies& copies = copies_of(parameter);
  if (!has_current_gradient(copies) || !copies.under_way.expired()) return;
  if (!factor.is_same(latest_factor_)) factor_on_host_ = factor.to(cpu).clone();
  latest_factor_ = factor;
  if (factor_on_host_.item() != 1) copies.factors.push_back(factor_on_host_);
  ++copies.grad_stamp.version;
}

Tensor Offload::gradient(const Tensor& parameter) {
  Copies& copies = copies_of(parameter);
  if (!has_current_gradient(copies)) return wrap(kernels::move_to(local_grad(parameter), cpu));
  copies.wait();
  for (const Tensor& factor : std::exchange(copies.factors, {}))
    kernels::launch(cpu, kernels::Scale{std::span(&copies.grad, 1), array_of(factor)});
  return wrap(copies.grad);
}

std::uint64_t Offload::version_of_value(const Tensor& parameter) {
  const Storage& storage = local_value(parameter).storage();
  return storage.version() - own_writes_[&storage];
}

Tensor Offload::value(const Tensor& parameter) {
  Copies& copies = copies_of(parameter);
  const Array& local = local_value(parameter);
  if (!copies.value_stamp.fits(local, version_of_value(parameter))) {
    copies.value = wrap(kernels::move_to(local, cpu));
    sharding::count_as(copies.value, MemoryKind::optimizer);
    copies.value_stamp = {local.weak_storage(), version_of_value(parameter)};
  }
  return copies.value;
}

void Offload::store(const Tensor& parameter, const Tensor& updated) {
  const Tensor own = value(parameter);
  if (!array_of(own).same_view(array_of(updated))) own.copy_(updated);
  sharding::set_local(parameter, own);
  ++own_writes_[&local_value(parameter).storage()];
}

}  // namespace shardgrad::detail
