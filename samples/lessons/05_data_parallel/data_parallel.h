#pragma once

#include "grading/lesson.h"

// One program uses several devices, which are numbered from 0. `x.device().index` says where a
// tensor is, and an op refuses tensors of different devices.

/// Given: copies `x` to that device, and counts its bytes as traffic of both ends. Autograd does
/// not see the copy. It is the only way by which a tensor may change its device in this lesson.
Tensor copy_to(const Tensor& x, int device);

/// Given: computes one row of output for each row of `samples`, on the device that has its
/// arguments.
using Model = std::function<Tensor(const Tensors& weights, const Tensor& samples)>;
/// Given: a scalar on the device of `output`, which is a mean over the rows of `output`.
using Loss = std::function<Tensor(const Tensor& output)>;

/// `x` on that device, as an op that autograd sees: backward copies the gradient to the device that
/// `x` is on. If `x` is on that device already, nothing is copied in either direction.
Tensor carry(const Tensor& x, int device);

// From here on, `batch` and `weights` are on device 0 and must not be changed. `batch` has at least
// one row, and each row is a sample. Backward must reach the weights, and `batch` if that needs it.
// Device 0 computes with the weights themselves and with a view of `batch`, and not with copies.

/// Cuts `batch` into shares of consecutive rows, and returns share d on device d. Their lengths
/// differ by at most 1, and the longer ones come first. There is a share for each of the `devices`,
/// unless the samples are fewer: then each sample is a share, and the last devices get none.
Tensors scatter(const Tensor& batch, int devices);

/// What `model(weights, batch)` gives, on device 0. Each device that has a share runs the model
/// once, on that share. It receives the share and the weights, and sends back its output.
Tensor parallel_forward(const Model& model, const Tensors& weights, const Tensor& batch,
                        int devices);

/// What `loss(model(weights, batch))` gives, on device 0. The devices work as in
/// `parallel_forward`, but each takes the loss of its own output, and sends back one float in place
/// of that output.
Tensor parallel_loss(const Model& model, const Loss& loss, const Tensors& weights,
                     const Tensor& batch, int devices);
