#pragma once

#include "grading/lesson.h"

// One head of attention over a sequence whose positions are split among the ranks of `world`. All
// tensors are float32, need no gradient and must be left unchanged.

/// Places in the whole sequence, in increasing order.
using Positions = std::vector<std::int64_t>;
/// The positions of each rank. Every rank has at least one, but their numbers may differ.
using Layout = std::vector<Positions>;

/// What one rank has: a contiguous row of each tensor for each of its positions.
struct Shard {
  Tensor q;  // [positions, features]
  Tensor k;  // [positions, features]
  Tensor v;  // [positions, value features]
};

/// Attention over some of the keys. A query that sees none of them has out = 0 and lse = -infinity.
struct Partial {
  Tensor out;  // [queries, value features]
  Tensor lse;  // [queries, 1]: the log of the sum of exp(score) over the keys that a query sees
};

struct Gradients {
  Tensor q;
  Tensor k;
  Tensor v;
};

// Given.

/// One rank's queries with one rank's keys and values. The tensors need not be contiguous.
struct Block {
  Tensor q;
  Tensor k;
  Tensor v;
  Positions query_positions;
  Positions key_positions;
  bool causal;  // whether a query sees only the keys at its own position and before
};

Partial attend(const Block& block);

/// This block's terms of the gradients of its q, k and v. `whole` is the result of its queries over
/// all the keys of the sequence, and `grad` is the gradient of `whole.out`.
Gradients attend_backward(const Block& block, const Partial& whole, const Tensor& grad);

/// A message under way. Its tensor must be left alone until `wait` returns, though one that is
/// being sent may be read.
class [[nodiscard]] Transfer {
 public:
  Transfer() = default;
  explicit Transfer(int number) : number_(number) {}

  /// Every transfer must be waited for. A second call, or one on `Transfer()`, does nothing.
  void wait() const;

 private:
  int number_ = -1;
};

// These are `world.send_async` and `world.recv_async`, watched by the checks. The tensor must be
// contiguous. Messages arrive in the order of sending, and a send ends only once its receive has
// begun.
Transfer start_send(const Tensor& tensor, int destination, const ProcessGroup& world);
Transfer start_recv(const Tensor& tensor, int source, const ProcessGroup& world);

// Yours.

/// The attention of the same queries over the keys of `a` and the keys of `b` together.
Partial merge(const Partial& a, const Partial& b);

/// Cuts positions 0 to `length` - 1 into 2 * `ranks` stretches, whose lengths differ by at most 1,
/// and gives rank r the r-th from the front and the r-th from the back. `length` >= 2 * `ranks`.
Layout zigzag(std::int64_t length, int ranks);

/// The attention of this rank's queries over the keys of all ranks. Every rank calls it together,
/// and sends only to the next one, (rank + 1) mod size.
Partial ring_forward(const Shard& own, const Layout& layout, bool causal,
                     const ProcessGroup& world);

/// The gradients of this rank's q, k and v. `saved` is what forward returned here, and `grad` is
/// the gradient of its `out`. Every rank calls it together, and sends only to the next one.
Gradients ring_backward(const Shard& own, const Partial& saved, const Tensor& grad,
                        const Layout& layout, bool causal, const ProcessGroup& world);
