#pragma once

#include "shardgrad/distributed/transport/rendezvous.h"

namespace shardgrad::detail {

/// Connects to every other rank over TCP. Throws in a build without Gloo.
ProcessJob join_gloo_job(const RendezvousSettings& settings);

}  // namespace shardgrad::detail
