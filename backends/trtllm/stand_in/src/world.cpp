#include "world.h"

#ifdef WITH_MPI
#include <mpi.h>

#include <chrono>
#include <cstdlib>
#include <thread>
#endif

namespace stand_in {

#ifdef WITH_MPI

World World::join() {
  World world;
  if (!std::getenv("OMPI_COMM_WORLD_SIZE")) return world;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  std::atexit([] { MPI_Finalize(); });
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  return world;
}

bool World::broadcast(bool value) const {
  if (size == 1) return value;
  // The library's ranks spin in a blocking broadcast; these nap, to leave the tests a core.
  MPI_Request request;
  MPI_Ibcast(&value, 1, MPI_CXX_BOOL, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return value;
}

#else

World World::join() { return {}; }

bool World::broadcast(bool value) const { return value; }

#endif

}  // namespace stand_in
