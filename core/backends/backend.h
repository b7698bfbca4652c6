#pragma once

#include <span>
#include <vector>

#include "backends/stream.h"
#include "base/group.h"
#include "kernels/kernels.h"

namespace roundel {

// Member m's share of a stream is the bytes from bounds[m] to bounds[m + 1].
using Bounds = SmallVector<size_t, 5>;

inline Bounds bounds_of(const Dims& rows, size_t row_bytes) {
  Bounds bounds(rows.size() + 1);
  for (size_t m = 0; m < rows.size(); ++m) bounds[m + 1] = bounds[m] + (rows[m] * row_bytes);
  return bounds;
}

// The first parts take the remainder.
inline Dims split_evenly(int64_t rows, int parts) {
  Dims split(parts, rows / parts);
  for (int64_t part = 0; part < rows % parts; ++part) ++split[part];
  return split;
}

// Moves data among the members of a group. All members make the same calls in the same order,
// with sizes that have been compared, from one thread at a time. A call either finishes or
// throws; after a throw the back end is not used again. `in` and `out` may be one object in
// allreduce and broadcast.
class Backend {
 public:
  virtual ~Backend() = default;

  // Sums in the order of the members. Those in `joined` (ascending) add nothing and get
  // nothing: their streams are empty.
  virtual void allreduce(const Group& group, const Reduction& reduction,
                         std::span<const int> joined, const Stream& in, const Stream& out,
                         size_t bytes) = 0;
  // `bounds` divides `in`.
  virtual void reduce_scatter(const Group& group, const Reduction& reduction, const Stream& in,
                              const Stream& out, const Bounds& bounds) = 0;
  // `bounds` divides `out`.
  virtual void allgather(const Group& group, const Stream& in, const Stream& out,
                         const Bounds& bounds) = 0;
  // `sends[m]` divides member m's `in`. `out` takes this member's share of each, in order.
  virtual void alltoall(const Group& group, const Stream& in, const Stream& out,
                        std::span<const Bounds> sends) = 0;

  // By default an allgather in which only the root has a share.
  virtual void broadcast(const Group& group, int root, const Stream& in, const Stream& out) {
    Bounds bounds(group.size() + 1, out.size());
    std::fill_n(bounds.begin(), root + 1, 0);
    allgather(group, in, out, bounds);
  }
};

}  // namespace roundel
