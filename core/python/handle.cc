#include "python/handle.h"

namespace roundel::python {

namespace nb = nanobind;

void Handle::attach(const Frontend& frontend, unsigned form, nb::handle tensors) {
  frontend_ = &frontend;
  form_ = form;
  try {
    if ((form & kGrouped) == 0) return attach_one(tensors);
    for (const nb::handle tensor : tensors) attach_one(tensor);
  } catch (const Error& error) {
    throw Error(error.kind(), operation->request.title(), ": ", error.what());
  }
}

void Handle::attach_one(nb::handle tensor) {
  Buffers& buffers = operation->buffers;
  const bool in_place = (form_ & kInPlace) != 0;
  Entry& entry = entries_.push_back(Entry{nb::borrow(tensor), {}});
  buffers.inputs.push_back(frontend_->take(tensor, in_place, leases_, entry.other));
  if (in_place) return;
  if (entry.other.is_valid()) entry.given = std::move(entry.other);
  if (operation->request.kind > Kind::Broadcast) return;
  entry.other = frontend_->empty_like(entry.given);
  buffers.outputs.push_back(frontend_->take(nb::object(entry.other), true, leases_, entry.other));
}

nb::object Handle::result_of(size_t i) const {
  const Entry& entry = entries_[i];
  if ((form_ & kInPlace) != 0) {
    if (entry.other.is_valid()) frontend_->assign(entry.given, entry.other);
    return entry.given;
  }
  if (entry.other.is_valid()) return entry.other;
  Buffers& buffers = operation->buffers;
  Output output{std::move(buffers.outputs[i]), std::move(buffers.owned[i])};
  if (nb::object tensor = give_directly(output, entry.given)) return tensor;
  return frontend_->adopt(std::move(output), entry.given);
}

nb::object Handle::result() const {
  if (operation->error) throw Error(*operation->error);
  if (frontend_ == nullptr) return nb::int_(operation->last_rank);
  nb::object tensors;
  if ((form_ & kGrouped) == 0) {
    tensors = result_of(0);
  } else {
    nb::list results;
    for (size_t i = 0; i < entries_.size(); ++i) results.append(result_of(i));
    tensors = nb::tuple(results);
  }
  if ((form_ & kWithRows) == 0) return tensors;
  return nb::make_tuple(tensors, frontend_->from_counts(operation->buffers.received_rows));
}

}  // namespace roundel::python
