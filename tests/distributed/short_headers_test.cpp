// Programs include these headers without their folders, so the build must go on writing them.

#include <gtest/gtest.h>
#include <shardgrad/distributed/checkpointer.h>
#include <shardgrad/distributed/data_parallel.h>
#include <shardgrad/distributed/ddp.h>
#include <shardgrad/distributed/differentiable.h>
#include <shardgrad/distributed/fsdp.h>
#include <shardgrad/distributed/mesh.h>
#include <shardgrad/distributed/parallel.h>
#include <shardgrad/distributed/pipeline.h>
#include <shardgrad/distributed/process_group.h>
#include <shardgrad/distributed/run.h>
#include <shardgrad/distributed/tensor_parallel.h>
#include <shardgrad/distributed/trace.h>

namespace {

TEST(ShortHeaders, DeclareWhatTheirFoldersDo) {
  namespace dist = shardgrad::dist;
  dist::spawn(
      [](dist::ProcessGroup& world) { EXPECT_EQ(dist::Mesh(world, {{"dp", -1}})["dp"].size(), 2); },
      {.ranks = 2});
}

}  // namespace
