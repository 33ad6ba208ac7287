#include "shardgrad/autograd/modes.h"

#include "shardgrad/core/check.h"

namespace shardgrad {

Autocast::Autocast(DType dtype)
    : scope_(detail::modes().autocast, dtype == float32 ? std::nullopt : std::optional(dtype)) {
  detail::check(dtype == float32 || dtype == bfloat16 || dtype == float16,
                "Autocast: expected bfloat16, float16 or float32, got {}", dtype);
}

}  // namespace shardgrad
