"""`half_async`: applies each push on arrival, but gives no weights to a worker that is too far ahead."""

from server.policies.base import PendingStep, UpdatePolicy


class BoundedLead(UpdatePolicy):
    def accept(self, pending: PendingStep) -> None:
        if pending.step.push:
            self.apply(pending.step.worker, pending.step.push)
        unanswered, self.waiting = [pending, *self.waiting], []
        for each in unanswered:
            if each.step.pull and self.lead(each.step.worker) >= self.settings.max_staleness:
                self.waiting.append(each)
            else:
                self.answer(each, self.should_pause())
