// Cuts the tokens that each expert was assigned into groups, for a grouped matmul.
//
// Constants: EXPERTS and TOP_K, and the TOKENS of a full group.
#pragma once

#include "cuda/helpers.cuh"
#include "matmul/weight.cuh"

struct Group {
  int expert, count;
  int first;         // Among the expert's assignments.
  int first_sorted;  // Among all assignments, when they are sorted by expert.

  // An expert's gated matmul reads tokens and writes sorted rows. The other one reads those, and
  // writes a row for each assignment. `assignments` are the group's own.
  DEVICE int source_row(int const* assignments, int token) const {
    return GLU != no_glu ? assignments[token] / TOP_K : first_sorted + token;
  }
  DEVICE int target_row(int const* assignments, int token) const {
    return GLU == no_glu ? assignments[token] : first_sorted + token;
  }
};

// For a whole warp, whose lanes each take a few experts.
class ExpertGroups {
 public:
  DEVICE explicit ExpertGroups(int const* counts) {
#pragma unroll
    for (int index = 0; index < OWN; index++) {
      sizes_[index] = lane() * OWN + index < EXPERTS ? counts[lane() * OWN + index] : 0;
      groups_ += ceil_div(sizes_[index], TOKENS);
      tokens_ += sizes_[index];
    }
  }

  DEVICE int size() const { return __reduce_add_sync(ALL_LANES, groups_); }

  // Past the last, `count` is 0.
  DEVICE Group operator[](int number) const {
    int group = number - sum_of_earlier_lanes(groups_), sorted = sum_of_earlier_lanes(tokens_);
    Group found{};
#pragma unroll
    for (int index = 0; index < OWN; index++) {
      int const first = group * TOKENS, size = sizes_[index];
      if (group >= 0 && first < size)
        found = {lane() * OWN + index, smaller(size - first, TOKENS), first, sorted + first};
      group -= ceil_div(size, TOKENS);
      sorted += size;
    }
    auto from_finder = [](int value) { return __reduce_max_sync(ALL_LANES, value); };
    return {from_finder(found.expert), from_finder(found.count), from_finder(found.first),
            from_finder(found.first_sorted)};
  }

 private:
  static constexpr int OWN = ceil_div(EXPERTS, 32);
  int sizes_[OWN], groups_ = 0, tokens_ = 0;
};
