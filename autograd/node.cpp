// Saving a tensor for backward and getting it back, and freeing a long graph without recursion.

#include "shardgrad/autograd/node.h"

#include "shardgrad/autograd/split/tag.h"

namespace shardgrad::detail {

Saved::Saved(const Tensor& tensor, const PackHook* pack) {
  if (!tensor.defined()) return;
  const Array& array = held_array(tensor);
  if (tagged(tensor)) split_ = split::splits_of(tensor);
  storage_ = array.weak_storage();
  version_ = array.storage().version();
  if (pack == nullptr) {
    array_ = array;
    return;
  }
  std::function<Tensor()> restore = (*pack)(wrap(array));
  check(restore != nullptr, "SavedTensorHooks: the pack hook returned no function");
  // Kernels assume that they get back the shape, dtype and device that were saved, and contiguous
  // memory if the saved array was contiguous. A user's hook may return anything, so check it.
  unpack_ = [restore = std::move(restore), packed = Port(array), dense = array.is_contiguous()] {
    const Array found = array_of(restore());
    check(found.shape() == packed.shape && found.dtype() == packed.dtype &&
              found.device() == packed.device,
          "SavedTensorHooks: packed {} {} on {}, but got back {} {} on {}", packed.dtype,
          packed.shape, packed.device, found.dtype(), found.shape(), found.device());
    return wrap(dense ? kernels::contiguous(found) : found);
  };
}

Tensor Saved::unpack(const std::string& op) const {
  if (const auto storage = storage_.lock()) {
    check(storage->version() == version_,
          "{}: a tensor that its backward needs was changed in place: saved at version {}, now at "
          "version {}",
          op, version_, storage->version());
  }
  Tensor tensor = unpack_ ? unpack_() : wrap(array_);
  if (split_) impl_of(tensor).tag = split_;
  return tensor;
}

Node::~Node() {
  // Each node owns the nodes of its inputs, so plain destruction would recurse once per op and
  // could overflow the stack. Nested destructors hand what they own to the outermost one, which
  // frees it in a loop.
  struct Owned {
    std::vector<Edge> inputs;
    std::vector<Saved> saved;
    std::function<void(autograd::Backward&)> backward;
  };
  thread_local std::vector<Owned>* backlog = nullptr;
  Owned owned{std::move(inputs), std::move(saved), std::move(backward)};
  if (backlog != nullptr) {
    backlog->push_back(std::move(owned));
    return;
  }
  std::vector<Owned> waiting;
  const Scoped collecting(backlog, &waiting);
  owned = {};
  while (!waiting.empty()) {
    owned = std::move(waiting.back());
    waiting.pop_back();
    owned = {};
  }
}

}  // namespace shardgrad::detail
