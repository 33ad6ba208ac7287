#pragma once

// Stands in for the CUDA toolkit's header of this name, with the two types that the simulator uses.

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
