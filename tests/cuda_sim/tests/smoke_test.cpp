#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

TEST(Runtime, StartsOnTheFirstDevice) {
  int device = -1;
  EXPECT_EQ(cudaGetDevice(&device), cudaSuccess);
  EXPECT_EQ(device, 0);
}
