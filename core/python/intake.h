#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <vector>

#include "base/view.h"

// Dims convert to and from Python lists.
template <>
struct nanobind::detail::type_caster<roundel::Dims> : list_caster<roundel::Dims, int64_t> {};

namespace roundel::python {

// Keeps a tensor's memory alive. Must be destroyed with the GIL held.
using Lease = std::unique_ptr<void, void (*)(void*)>;
using Leases = SmallVector<Lease, 2>;

// Views a tensor through DLPack's exchange API or the buffer protocol, if it allows that.
std::optional<View> take_directly(nanobind::handle tensor, bool writable, Leases& leases);
// Views a pair of a DLPack capsule or a buffer, and the name of the type that it really holds.
View take_exported(nanobind::handle exported, bool writable, Leases& leases);

// Memory that the engine allocated for a result, in row-major order.
struct Output {
  View view;
  std::shared_ptr<std::byte> memory;
};

nanobind::capsule to_capsule(Output output);
// Makes a tensor through the exchange API of `like`'s class. Without one, leaves `output` alone
// and returns an invalid object.
nanobind::object give_directly(Output& output, nanobind::handle like);

}  // namespace roundel::python
