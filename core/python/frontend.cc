#include "python/frontend.h"

namespace roundel::python {

namespace nb = nanobind;

Frontend::Frontend(nb::handle adapter)
    : empty_like(adapter.attr("empty_like")),
      adopt(adapter.attr("adopt")),
      assign(adapter.attr("assign")),
      from_counts(adapter.attr("from_counts")),
      plain_classes_(nb::cast<nb::tuple>(adapter.attr("plain_classes"))),
      lazy_checks_(nb::cast<nb::tuple>(adapter.attr("lazy_checks"))),
      resolve_(adapter.attr("resolve")),
      export_(adapter.attr("export")) {}

bool Frontend::is_plain(nb::handle tensor) const {
  bool listed = false;
  for (const nb::handle plain : plain_classes_) listed = listed || tensor.type().is(plain);
  if (!listed) return false;
  for (const nb::handle is_lazy : lazy_checks_) {
    if (is_lazy(tensor).ptr() == Py_True) return false;
  }
  return true;
}

View Frontend::take(nb::handle tensor, bool writable, std::vector<Lease>& leases,
                    nb::object& stand_in) const {
  if (is_plain(tensor)) {
    if (auto view = take_directly(tensor, writable, leases)) return std::move(*view);
  }
  const nb::object resolved = resolve_(tensor, writable);
  if (!resolved.is(tensor)) stand_in = resolved;
  return take_exported(export_(resolved), writable, leases);
}

}  // namespace roundel::python
