#pragma once

#include <string>

namespace shardgrad::detail {

/// For a failure that must not cost the rest of the work: the calling rank goes on, and throws the
/// first such message once its body has returned.
void fail_at_end(const std::string& message);

/// The exit status that `dist::run` gives for the calling rank, unless its body fails or returns
/// another.
void exit_with(int status);

}  // namespace shardgrad::detail
