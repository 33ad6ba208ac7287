#pragma once

#include <shardgrad/shardgrad.h>

#include <cstdint>
#include <functional>
#include <vector>

// What every lesson's header includes.

namespace sg = shardgrad;
using sg::Tensor;
using sg::dist::ProcessGroup;
using Tensors = std::vector<Tensor>;

/// Marks a hole for the student to fill. It throws an error that names the function around it.
[[noreturn]] void not_written_yet(const char* function = __builtin_FUNCTION());
