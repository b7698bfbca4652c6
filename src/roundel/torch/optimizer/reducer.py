"""One wrapped optimizer's parameters, and its meetings with the other ranks."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel.reduce_ops import Adasum, Average, Sum
from roundel.torch import ops
from roundel.torch.optimizer.arguments import Groups, group_positions
from roundel.torch.optimizer.backward import slot_of
from roundel.torch.optimizer.cohort import Cohort, Policy, digest, form_cohort
from roundel.torch.optimizer.hub import Hub, Place, hub_of, running_hub
from roundel.torch.optimizer.reconcile import fingerprint, reconcile
from roundel.torch.optimizer.slot import Holds, Slot

_tokens = itertools.count()


class Reducer:
    """Nothing but its optimizer refers to it, so the hooks stop when that is dropped."""

    def __init__(self, policy: Policy, given_names: Mapping[Tensor, str]) -> None:
        self.policy = policy
        self.names = dict(given_names)
        self.parameters: list[Tensor] = []  # In the order that all ranks share.
        self.cohorts: list[Cohort] = []
        self._slots: list[Slot] = []
        self._known: set[int] = set()
        self._token = next(_tokens)
        self._settled: tuple[weakref.ref[Hub], int] | None = None
        weakref.finalize(self, _release, self._slots, self._token).atexit = False

    @property
    def hub(self) -> Hub | None:
        return hub_of(self.policy.method.process_set)

    def adopt(self, param_groups: Sequence[dict[str, Any]], groups: Groups = None) -> None:
        """Take in those of the optimizer's parameters that are new."""
        known = self._known
        fresh = {
            parameter: f"allreduce.noname.{number}.{index}"
            for number, group in enumerate(param_groups)
            for index, parameter in enumerate(group["params"])
            if id(parameter) not in known
        }
        if not fresh:
            return
        hub = self.hub
        for parameter, default_name in fresh.items():
            self.names.setdefault(parameter, default_name)
        # The model's order predicts that of backward, and holds on all ranks even if the
        # optimizer was built from sets.
        named = [(name, parameter) for parameter, name in self.names.items() if parameter in fresh]
        parameters = [parameter for _, parameter in named]
        slots = [slot_of(parameter) for parameter in parameters]
        cohort = form_cohort(named, slots, group_positions(parameters, groups), self.policy)
        for slot in slots:
            if self.policy.method.op == Adasum:
                slot.owners.clear()  # Gradients stay local, whoever wrapped them before.
            else:
                slot.owners.add(self._token)
        known.update(map(id, parameters))
        self.parameters += parameters
        self.cohorts.append(cohort)
        self._slots += slots
        if hub is not None:
            hub.enrol(cohort)
            self._settled = self._settled or (weakref.ref(hub), hub.uneven_rounds)

    def is_unsettled(self, hub: Hub) -> bool:
        """Whether the ranks have been in different places since they last agreed on our slots."""
        settled_at = self._settled[1] if self._settled and self._settled[0]() is hub else 0
        return settled_at != hub.uneven_rounds

    def meet(self, hub: Hub, place: Place, scaling: object = None) -> None:
        """Answer the other ranks until they arrive, and leave with the same gradients as they.

        Ranks may step together only if their `scaling` is equal.
        """
        self._check_not_superseded()
        slots = self._slots
        errand = digest(([cohort.key for cohort in self.cohorts], place.name, scaling))
        while True:
            wanted = [slot for slot in slots if slot.parts()[1] is not None]
            # Pointless while there are local parts: another round follows their reduction.
            edits = 0 if wanted else fingerprint(slots, thorough=self.is_unsettled(hub))
            outcome = hub.round(place, wanted, errand, edits)
            if outcome.reduced or outcome.ranks_at[Place.BACKWARD]:
                continue
            if outcome.same_errand or place is Place.SYNCHRONIZE:
                break
        hub.meetings += 1
        if not outcome.same_errand:
            return
        if not outcome.same_fingerprint:
            reconcile(slots, hub.saw_edits or not self.is_unsettled(hub), hub.process_set)
        self._settled = (weakref.ref(hub), hub.uneven_rounds)
        if place is Place.SYNCHRONIZE:
            self._mark(Holds.REDUCED)

    def agree_on_loss(self, loss: Any) -> Any:
        """The loss that the reduced gradients belong to. Anything but a scalar stays as it is."""
        method = self.policy.method
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        is_scalar = is_tensor or isinstance(loss, int | float)
        value = loss.item() if is_tensor else loss if is_scalar else 0.0
        totals = torch.tensor([is_scalar, value], dtype=torch.float64)
        name = self.cohorts[0].label("loss")
        ops.allreduce_(totals, name=name, op=Sum, process_set=method.process_set)
        scalars, total = totals.tolist()
        if not scalars or not (is_scalar or loss is None):
            return loss
        if method.op == Average:
            total /= method.process_set.size()
        return torch.full_like(loss, total) if is_tensor else total

    def stepped(self) -> None:
        self._restart_count()
        self._mark(Holds.APPLIED)

    def zeroed(self) -> None:
        self.forget()
        for slot in self._slots:
            slot.holds = Holds.LOCAL
            slot.dirty = slot.suspect = False

    def forget(self) -> None:
        """Drop pending reductions and the count of passes."""
        self._restart_count()
        hub = running_hub(self.policy.method.process_set)
        if hub is not None:
            hub.spoil_flights(self._slots)

    def _restart_count(self) -> None:
        self.policy.passes = 0
        for cohort in self.cohorts:  # These differ if a later optimizer shares the parameters.
            cohort.policy.passes = 0

    def _mark(self, holds: Holds) -> None:
        for slot in self._slots:
            gradient = slot.gradient
            local = gradient is None or slot.dirty
            slot.holds = Holds.LOCAL if local else holds
            slot.suspect = False
            slot.remember(gradient)

    def _check_not_superseded(self) -> None:
        method = self.policy.method
        for cohort in {slot.cohort for slot in self._slots}:
            latest = cohort.policy.method
            if latest.op != method.op or latest.process_set is not method.process_set:
                raise ValueError(
                    f"The parameters of this optimizer have since been wrapped, with "
                    f"{cohort.names[0]!r}, under another `op` or `process_set`. A gradient is "
                    "reduced once, as the latest DistributedOptimizer says: wrap this one again."
                )


def _release(slots: list[Slot], token: int) -> None:
    for slot in slots:
        slot.owners.discard(token)
