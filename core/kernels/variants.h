#pragma once

#include "kernels/kernels.h"

namespace roundel {

extern const Variant kPortable;
extern const Variant kAvx2;
extern const Variant kAvx512;

// The rare cases, one element at a time: scaled or averaged integers, long double, and
// complex products.
void reduce_scalar(const ReduceCall& call);

}  // namespace roundel
