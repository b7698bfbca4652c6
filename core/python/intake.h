#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "base/view.h"

namespace roundel::python {

// Keeps a tensor's memory alive. Must be destroyed with the GIL held.
using Lease = std::unique_ptr<void, void (*)(void*)>;

// Views a tensor whose class has DLPack's exchange API, a DLPack capsule, an object with the
// buffer protocol, or a pair of such an object and the name of the type that it really holds.
// An exception stands for a tensor that its framework refused to export.
View take_tensor(nanobind::handle source, bool writable, std::vector<Lease>& leases);

// Hands row-major memory to a framework.
nanobind::capsule to_capsule(const View& view, std::shared_ptr<std::byte> memory);

DType dtype_named(std::string_view name);

}  // namespace roundel::python
