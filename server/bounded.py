"""`half_async`: apply each push on arrival, but give no weights to a worker that is too far ahead."""

from server.sweep import Call, Sweep


class BoundedLead(Sweep):
    def accept(self, call: Call) -> None:
        if call.step.push:
            self.apply(call.step, call.step.push)
        calls, self.waiting = [call, *self.waiting], []
        for each in calls:
            if each.step.pull and self.lead(each.step.worker) >= self.settings.max_staleness:
                self.waiting.append(each)
            else:
                self.answer(each, self.should_pause())
