// The MPI ranks. Outside `mpirun`, or built without MPI, there is one.
#pragma once

namespace stand_in {

struct World {
  // Starts MPI, and has it finalised at exit.
  static World join();

  // Every rank calls it once an iteration, and gets what the leader gave.
  bool broadcast(bool value) const;

  int rank = 0;
  int size = 1;
};

}  // namespace stand_in
