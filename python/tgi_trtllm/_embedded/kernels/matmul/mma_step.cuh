// One step along a tile's rows, for the GEMVs on the tensor cores.
//
// Weights go from memory straight into the registers of an MMA's left operand. A sum may take
// its terms in any order, so each thread keeps the 16 neighbouring bytes that it loaded, and has
// the inputs that belong to them. Several warps split the inputs.
//
// Constants: those of weight.cuh; the ROWS of a tile, and the PARTS into which warps split them.
#pragma once

#include "cuda/helpers.cuh"
#include "matmul/weight.cuh"

constexpr int WARPS = THREADS / 32, COLUMNS = ROWS / HALVES, TILES = ceil_div(OUTPUTS, COLUMNS);
constexpr int OWN_ROWS = ROWS / 8;  // Of a thread.
constexpr int STEPS = ceil_div(ROW_CHUNKS, 4 * PARTS), OCTETS = CHUNK_VALUES / 8;

// The chunk of a row that a thread has in this step. It may be past the row's end.
DEVICE int own_chunk(int step) { return (step * PARTS + threadIdx.x / 32 % PARTS) * 4 + member(); }
DEVICE bool is_inside(int step) {
  return (step + 1) * 4 * PARTS <= ROW_CHUNKS || own_chunk(step) < ROW_CHUNKS;
}
DEVICE Chunk load_octet(Chunk const* row, int step, int octet) {
  return is_inside(step) ? row[own_chunk(step) * OCTETS + octet] : Chunk{};
}

// Gates come first in a tile. Past the end, rows repeat the last one.
DEVICE int weight_row(int expert, int tile, int row) {
  int column = tile * COLUMNS + row % COLUMNS;
  return (expert * HALVES + row / COLUMNS) * OUTPUTS +
         (OUTPUTS % COLUMNS ? smaller(column, OUTPUTS - 1) : column);
}

// What a thread has of each of its rows for one step.
struct Stage {
  Chunk chunks[OWN_ROWS];
  Scales<CHUNK_VALUES> scales[OWN_ROWS];

  DEVICE void fetch(Weight const& weight, int expert, int tile, int step) {
    int chunk = is_inside(step) ? own_chunk(step) : ROW_CHUNKS - 1;
#pragma unroll
    for (int index = 0; index < OWN_ROWS; index++) {
      int row = weight_row(expert, tile, 8 * index + quad());
      chunks[index] = load_streaming(weight.row(row) + chunk);
      scales[index].load(weight, row, chunk * CHUNK_VALUES);
    }
  }

  // By an octet of the inputs of 8 tokens for each of SETS.
  template <int SETS>
  DEVICE void multiply(float (&sums)[SETS][OWN_ROWS / 2][4], int octet,
                       Chunk const (&right)[SETS]) const {
#pragma unroll
    for (int first = 0; first < OWN_ROWS; first += 2) {
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
        u32 left[4];
#pragma unroll
        for (int index = 0; index < 4; index++) {
          int row = first + index % 2;
          left[index] = widen(chunks[row], octet, pair + index / 2, scales[row].at(8 * octet));
        }
#pragma unroll
        for (int set = 0; set < SETS; set++)
          mma<DTYPE>(sums[set][first / 2], left, right[set].word[pair], right[set].word[pair + 1]);
      }
    }
  }
};
