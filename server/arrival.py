"""`async` and `geo`: apply each push on arrival, in the order of its split, and only once."""

from server.sweep import Call, Sweep


class OnArrival(Sweep):
    def accept(self, call: Call) -> None:
        # Handler threads can reorder a worker's calls, so a push may have to wait for the one before it.
        self.waiting.append(call)
        while due := next((each for each in self.waiting if self._gap(each) <= 0), None):
            self.waiting = [each for each in self.waiting if each is not due]
            if push := due.step.push:
                repeated = self._gap(due) < 0  # a worker died after this server had its push
                (self.discard if repeated else self.apply)(due.step, push)
            self.answer(due, self.should_pause())

    def _gap(self, call: Call) -> int:
        """The batches that lie between the split's position and the push."""
        if call.step.push is None:
            return 0
        span = call.step.push.spans[0]
        return span.first - self.positions.get(span.split, 0)
