"""`async`: applies each push on arrival, in the order of its split, and only once."""

from server.policies.base import PendingStep, UpdatePolicy


class OnArrival(UpdatePolicy):
    def accept(self, pending: PendingStep) -> None:
        # Handler threads can reorder a worker's calls, so a push may have to wait for the one before it.
        self.waiting.append(pending)
        while due := next((each for each in self.waiting if self._gap(each) <= 0), None):
            self.waiting = [each for each in self.waiting if each is not due]
            if push := due.step.push:
                repeated = self._gap(due) < 0  # a worker sent it to this server, died, and was replaced
                (self.discard if repeated else self.apply)(due.step.worker, push)
            self.answer(due, self.should_pause())

    def _gap(self, pending: PendingStep) -> int:
        """The number of batches between the split's position and the push's first.

        A server has had all of a push or none of it, and only its first split can be one that has been begun.
        """
        if pending.step.push is None:
            return 0
        batches = pending.step.push.batches[0]
        return batches.first - self.positions.get(batches.split, 0)
