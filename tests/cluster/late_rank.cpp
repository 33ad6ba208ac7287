// A job whose last rank is late for every poll, by the milliseconds of its argument, as on a busy
// machine. MPI's profiling interface lets a program replace a call and reach the real one as PMPI_.
#include <mpi.h>

#include <chrono>
#include <string>
#include <thread>

#include "shardgrad/distributed/launching/run.h"

namespace {
std::chrono::milliseconds lateness{0};
}

extern "C" int MPI_Testsome(int incount, MPI_Request* array_of_requests, int* outcount,
                            int* array_of_indices, MPI_Status* array_of_statuses) {
  std::this_thread::sleep_for(lateness);
  return PMPI_Testsome(incount, array_of_requests, outcount, array_of_indices, array_of_statuses);
}

extern "C" int MPI_Barrier(MPI_Comm comm) {
  MPI_Request request = MPI_REQUEST_NULL;
  PMPI_Ibarrier(comm, &request);
  std::this_thread::sleep_for(lateness);
  return PMPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char** argv) {
  return shardgrad::dist::run([&](shardgrad::dist::ProcessGroup& world) {
    world.barrier();
    if (argc > 1 && world.rank() == world.size() - 1)
      lateness = std::chrono::milliseconds(std::stoi(argv[1]));
  });
}
