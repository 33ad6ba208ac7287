// The backward pass. Start at `Pass::run`. A pass has three steps:
// 1. `discover` finds the nodes that the outputs depend on and sorts them, latest first. An op
//    finishes after the ops that made its inputs, so that is a topological order.
// 2. `seed` gives each output the gradient to start from.
// 3. `run_node` calls each op's backward function, which adds to its inputs' gradients with `add`
//    or `sink`. Then `release` counts down each input's users, and finishes a leaf at 0.
//
// On a first reading, skip the lines about workers (workers.h), and about tags and `summed_over`
// (split/tag.h).

#include "shardgrad/autograd/engine.h"

#include <algorithm>
#include <deque>
#include <memory_resource>
#include <unordered_map>

#include "shardgrad/autograd/anomaly.h"
#include "shardgrad/autograd/split/tag.h"
#include "shardgrad/autograd/workers.h"

namespace shardgrad {
namespace detail {

/// One call of `backward` or `grad`. Unfinished gradients are kept here, and not in the graph.
class Pass {
 public:
  static inline thread_local Pass* current = nullptr;

  /// With `wanted`, gradients are captured at those tensors instead of being added to leaves.
  Pass(const char* op, const std::vector<Tensor>& outputs, const std::vector<Tensor>* wanted,
       BackwardOptions options)
      : op_(op), options_(options), capturing_(wanted != nullptr) {
    check(!options.create_graph, "{}: second derivatives (create_graph) are not supported", op);
    for (const Tensor& output : outputs) {
      check(output.requires_grad(),
            "{}: the tensor needs no gradient: nothing that it came from does", op);
      roots_.push_back(impl_of(output).origin);
    }
    discover();
    if (wanted != nullptr) prune(*wanted);
  }

  void run(const std::vector<Tensor>& grad_outputs) {
    const TraceScope span(op_, "pass");
    const PauseOtherWorkers paused;
    const Scoped running(current, this);
    const Scoped unsummed(adding_summed_over, split::Group());
    const Scoped quiet(modes(), Modes{.grad = false});
    seed(grad_outputs);
    for (const Edge& root : roots_) release(root);
    const std::function<void(Node&)> on_a_worker = [this](Node& node) {
      const Scoped same_pass(current, this);
      run_node(node);
    };
    for (std::span<Node* const> left = order_; !left.empty();) {
      const std::span<Node* const> nodes = next_nodes(left);
      const bool done = nodes.size() > 1 && run_on_workers(nodes, on_a_worker);
      for (Node* node : nodes) {
        if (!done) run_node(*node);
        for (const Edge& input : node->inputs) release(input);
      }
      left = left.subspan(nodes.size());
    }
    for (; !callbacks_.empty(); callbacks_.pop_front()) {
      const TraceScope callback("end of backward", "hook");
      callbacks_.front()();
    }
  }

  /// For `grad`: the gradient that arrived at `edge`, or an undefined tensor.
  Tensor captured(const Edge& edge) {
    if (!states_.contains(edge.node.get())) return {};
    return with_tag(wrap(pending(edge).sum), port_of(edge), state(edge));
  }
  void at_end(std::function<void()> callback) {
    const PauseOtherWorkers paused;
    callbacks_.push_back(std::move(callback));
  }
  bool is_inner() const { return is_inner_; }
  bool awaits(const Node* node) const {
    const auto found = states_.find(node);
    return found != states_.end() && found->second.users > 0;
  }
  bool needs(const Edge& edge) { return edge.node && state(edge).needed; }

  /// Memory for a kernel to write or add the edge's next gradient to. It holds the sum so far, if
  /// there is one, and is not shared with another edge's gradient.
  kernels::Sink sink(const Edge& edge) {
    const Port& port = port_of(edge);
    reach(edge);
    if (goes_straight_to_leaf(edge)) return edge.node->leaf->sink(port);
    auto& [sum, owned] = pending(edge);
    const bool accumulate = sum.defined();
    if (!accumulate) {
      sum = Array(port.shape, port.dtype, port.device);
    } else if (!owned && !(sum.sole_owner() && sum.is_contiguous())) {
      sum = kernels::clone(sum, port.dtype);
    }
    owned = true;
    return {sum, accumulate};
  }

  /// Adds `grad` to the edge's gradient. The first to arrive is kept without a copy, if possible.
  void add(const Edge& edge, Array grad) {
    const Port& port = port_of(edge);
    if (grad.shape() != port.shape) return kernels::sum_into(grad, sink(edge));
    if (grad.dtype() == port.dtype && grad.device() == port.device) {
      reach(edge);
      if (goes_straight_to_leaf(edge)) return edge.node->leaf->add(port, std::move(grad));
      if (!pending(edge).sum.defined()) {
        pending(edge).sum = std::move(grad);
        return;
      }
    }
    kernels::write(grad, sink(edge));
  }

  /// `add` for a gradient that has already been summed over the ranks that its tag names.
  void add_summed(const Edge& edge, const Tensor& grad) {
    const Scoped scope(adding_summed_over, impl_of(grad).tag->group);
    add(edge, held_array(grad));
  }

  static const Port& port_of(const Edge& edge) { return edge.node->outputs[edge.output]; }

 private:
  /// The gradient so far of one output of a node.
  struct Pending {
    Array sum;
    bool owned = false;  // whether `sink` has made sure that `sum` may be written to
  };
  /// What this pass knows about one node.
  struct State {
    std::span<Pending> grads;  // one for each output
    int users = 0;             // edges into this node that have yet to deliver a gradient
    bool needed = true;        // false if `prune` has found that no wanted tensor needs it
    bool wanted = false;       // it made a tensor whose gradient `grad` returns
    bool reached = false;      // a gradient has arrived
    /// Set while every gradient that has arrived is already a sum over these ranks. If the program
    /// sums the gradient with a collective of its own, that must not count it twice.
    split::Group summed_over;
  };

  /// Notes that a gradient is arriving at `edge`.
  void reach(const Edge& edge) {
    State& target = state(edge);
    if (!std::exchange(target.reached, true)) {
      if (adding_summed_over && !port_of(edge).split) target.summed_over = adding_summed_over;
    } else if (target.summed_over != adding_summed_over) {
      target.summed_over = nullptr;
    }
  }

  /// A gradient as the program's hooks and backward functions see it.
  static Tensor with_tag(const Tensor& grad, const Port& port, const State& state) {
    if (!grad.defined()) return grad;
    if (port.split) return split::with_tag(grad, port.split);
    return state.summed_over ? split::with_term(grad, state.summed_over, {}) : grad;
  }

  /// Several inputs may share one gradient, so code that could write to it gets a copy.
  static Array writable(Array grad) {
    if (grad.defined() && !grad.sole_owner()) grad = kernels::clone(grad, grad.dtype());
    return grad;
  }

  State& state(const Edge& edge) { return states_.at(edge.node.get()); }
  Pending& pending(const Edge& edge) { return state(edge).grads[edge.output]; }
  bool goes_straight_to_leaf(const Edge& edge) const {
    return edge.node->leaf && !capturing_ && port_of(edge).hooks.empty();
  }

  void discover() {
    const auto visit = [&](const Edge& edge) {
      if (edge.node && states_[edge.node.get()].users++ == 0 && !edge.node->leaf)
        order_.push_back(edge.node.get());
    };
    std::ranges::for_each(roots_, visit);
    for (std::size_t next = 0; next < order_.size();)
      std::ranges::for_each(order_[next++]->inputs, visit);
    std::ranges::sort(order_, std::greater(), &Node::sequence);

    std::size_t outputs = 0;
    for (const auto& [node, state] : states_) outputs += node->outputs.size();
    pending_.resize(outputs);
    for (auto& [node, state] : states_) {
      state.grads =
          std::span(pending_).subspan(outputs -= node->outputs.size(), node->outputs.size());
    }
  }

  /// Marks as needed only the nodes that lie between the outputs and a wanted tensor.
  void prune(const std::vector<Tensor>& wanted) {
    for (auto& [node, state] : states_) state.needed = false;
    for (const Tensor& input : wanted) {
      check(input.requires_grad(), "{}: an input needs no gradient", op_);
      const auto found = states_.find(impl_of(input).origin.node.get());
      if (found != states_.end()) found->second.needed = found->second.wanted = true;
    }
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
      if (feeds_needed(**node)) states_.at(*node).needed = true;
    }
  }

  bool feeds_needed(const Node& node) {
    return std::ranges::any_of(node.inputs, [&](const Edge& input) { return needs(input); });
  }

  void seed(const std::vector<Tensor>& grads) {
    check(grads.empty() || grads.size() == roots_.size(), "{}: {} outputs but {} gradients", op_,
          roots_.size(), grads.size());
    for (std::size_t i = 0; i < roots_.size(); ++i) {
      const Port& port = port_of(roots_[i]);
      if (i < grads.size() && grads[i].defined()) {
        const Tensor grad = split::fit_gradient(grads[i], port);
        check(grad.shape() == port.shape, "{}: the gradient has shape {}, the output {}", op_,
              grads[i].shape(), port.shape);
        add(roots_[i], array_of(grad));
      } else {
        const Shape whole = split::whole_shape(port.shape, port.split.get());
        check(whole.numel() == 1, "{}: an output of shape {} needs a gradient to start from", op_,
              whole);
        const Array one(port.shape, port.dtype, port.device);
        kernels::fill(one, 1);
        add(roots_[i], one);
      }
    }
  }

  static void run_hooks(const Port& port, const State& state, Array& grad) {
    if (!grad.defined()) return;
    port.hooks.for_each([&](const auto& hook) {
      const PauseOtherWorkers paused;
      const TraceScope span("gradient hook", "hook");
      grad = writable(std::move(grad));
      Tensor replacement = hook(with_tag(wrap(grad), port, state));
      if (!replacement.defined()) return;
      replacement = split::fit_gradient(replacement, port);
      check(replacement.shape() == port.shape,
            "register_hook: a hook returned shape {} for a gradient of shape {}",
            replacement.shape(), port.shape);
      grad = array_of(replacement.to(port.device).to(port.dtype));
    });
  }

  /// Notes that an edge has delivered its gradient. After the last edge into a leaf, it completes
  /// the leaf's gradient and runs the leaf's hooks.
  void release(const Edge& edge) {
    if (!edge.node) return;
    State& target = state(edge);
    if (--target.users > 0 || !edge.node->leaf || !target.reached) return;
    Array& sum = pending(edge).sum;
    run_hooks(port_of(edge), target, sum);
    if (capturing_) return;
    edge.node->summed_over = target.summed_over;
    if (sum.defined()) edge.node->leaf->add(port_of(edge), std::exchange(sum, {}));
    edge.node->leaf->after_accumulation.for_each([](const auto& hook) {
      const TraceScope span("post-accumulation hook", "hook");
      hook();
    });
  }

  /// Runs the hooks of the node's outputs and then its backward function, and frees what it saved.
  void run_node(Node& node) {
    const State& own = states_.at(&node);
    if (!own.needed || !own.reached) return;
    autograd::Backward backward(*this, node);
    for (std::size_t output = 0; output < own.grads.size(); ++output) {
      Array& sum = own.grads[output].sum;
      const Port& port = node.outputs[output];
      if (!port.hooks.empty()) run_hooks(port, own, sum);
      Array grad = own.wanted ? sum : std::exchange(sum, {});
      backward.grads_.push_back(node.pure ? wrap(std::move(grad))
                                          : with_tag(wrap(writable(std::move(grad))), port, own));
    }
    if (capturing_ && !feeds_needed(node)) return;

    check(node.backward != nullptr,
          "{}: backward ran through this op before, and freed what it saved; "
          "pass retain_graph to run it again",
          node.name);
    const TraceScope span(node.name, "backward");
    backward.saved_.reserve(node.saved.size());
    for (const Saved& saved : node.saved) backward.saved_.push_back(saved.unpack(node.name));
    RunningOp running{node.name};
    const Scoped inside(modes().op, &running);
    const Scoped passed_on(adding_summed_over,
                           node.pure && !node.backward_sums_over ? own.summed_over : nullptr);
    if (options_.retain_graph || node.saved.empty()) {
      node.backward(backward);
    } else {
      node.saved.clear();  // first, so that the op may reuse a saved tensor's memory
      std::exchange(node.backward, nullptr)(backward);
    }
    for (const auto& [grad, version] : backward.lent_) {
      check(held_array(grad).storage().version() == version,
            "{}: backward wrote to a gradient after add_grad had taken it; pass a clone",
            node.name);
    }
    if (detect_anomaly_) check_gradients(node);
  }

  void check_gradients(const Node& node) {
    for (const Edge& input : node.inputs) {
      if (!needs(input)) continue;
      const Anomaly anomaly =
          find_anomaly(goes_straight_to_leaf(input) ? input.node->leaf->grad : pending(input).sum);
      check(anomaly == Anomaly::none, "{}: produced {} in backward", node.name, describe(anomaly));
    }
  }

  /// The ranks over which the gradients that this thread is adding have been summed; usually null.
  static inline thread_local split::Group adding_summed_over;

  const char* op_;
  BackwardOptions options_;
  bool capturing_;
  bool is_inner_ = current != nullptr;
  bool detect_anomaly_ = modes().anomaly;
  std::vector<Edge> roots_;
  std::vector<Node*> order_;  // without the leaves, latest first
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<const Node*, State> states_{&arena_};
  std::vector<Pending> pending_;
  std::deque<std::function<void()>> callbacks_;
};

bool is_inner_backward() { return Pass::current != nullptr && Pass::current->is_inner(); }

bool awaits_gradient(const Tensor& leaf) {
  return Pass::current != nullptr && Pass::current->awaits(impl_of(leaf).origin.node.get());
}

kernels::Sink Access::sink(autograd::Backward& backward, std::size_t input) {
  return backward.needs_grad(input) ? backward.pass_.sink(backward.node_.inputs[input])
                                    : kernels::Sink{};
}

}  // namespace detail

namespace autograd {

using detail::check;

const Tensor& Backward::grad(std::size_t output) {
  if (!has_grad(output)) {
    const detail::Port& port = node_.outputs[output];
    grads_[output] = detail::wrap(kernels::zeros(port.shape, port.dtype, port.device));
    if (!node_.pure) detail::impl_of(grads_[output]).tag = port.split;
  }
  return grads_[output];
}

bool Backward::has_grad(std::size_t output) const {
  check(output < grads_.size(), "{}: backward asked for output {} of {}", node_.name, output,
        grads_.size());
  return grads_[output].defined();
}

const Tensor& Backward::saved(std::size_t index) const {
  check(index < saved_.size(), "{}: backward asked for saved tensor {} of {}", node_.name, index,
        saved_.size());
  return saved_[index];
}

bool Backward::needs_grad(std::size_t input) const {
  check(input < node_.inputs.size(), "{}: backward asked for input {} of {}", node_.name, input,
        node_.inputs.size());
  return pass_.needs(node_.inputs[input]);
}

void Backward::add_grad(std::size_t input, Tensor grad) {
  if (!needs_grad(input) || !grad.defined()) return;
  const detail::Port& port = detail::Pass::port_of(node_.inputs[input]);
  const Shape& shape = port.shape;
  if (!node_.pure && (port.split || detail::tagged(grad)))
    grad = detail::split::fit_gradient(grad, port);
  check(detail::broadcasts_to(shape, grad.shape()),
        "{}: backward gave shape {} for input {} of shape {}", node_.name, grad.shape(), input,
        shape);
  if (detail::tagged(grad)) return pass_.add_summed(node_.inputs[input], grad);
  detail::Array array = detail::array_of(grad);
  if (!node_.pure && detail::Access::pointer(grad).use_count() > 1)
    lent_.emplace_back(grad, array.storage().version());
  grad = {};  // so that a temporary's memory can become the gradient
  pass_.add(node_.inputs[input], std::move(array));
}

void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& grad_outputs,
              BackwardOptions options) {
  detail::Pass("backward", outputs, nullptr, options).run(grad_outputs);
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  detail::Pass pass("grad", outputs, &inputs, {options.retain_graph, options.create_graph});
  pass.run(options.grad_outputs);
  std::vector<Tensor> grads;
  for (const Tensor& input : inputs) {
    const Tensor found = pass.captured(detail::impl_of(input).origin);
    // As in `Tensor::grad`, a parameter's gradient is an ordinary tensor with this rank's part.
    grads.push_back(detail::impl_of(input).placement ? own_part(found) : found);
    check(grads.back().defined() || options.allow_unused,
          "grad: the outputs do not depend on input {}; pass allow_unused to accept that",
          grads.size() - 1);
  }
  return grads;
}

void on_backward_end(std::function<void()> callback) {
  check(detail::Pass::current != nullptr, "on_backward_end: no backward pass is running");
  detail::Pass::current->at_end(std::move(callback));
}

}  // namespace autograd
}  // namespace shardgrad
