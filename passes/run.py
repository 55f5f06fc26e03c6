"""A run from start to end: restores the servers, and does so again whenever the pass loop must go back."""

import logging
from typing import Literal

from passes import resume
from passes.commits import Commits
from passes.job import Job
from passes.loop import GoBack, PassLoop, Stopped
from passes.partitions import Partitions
from passes.rates import check_freeze
from passes.restore import restore
from passes.schedule import passes_from
from ps_trainer.wire.transport import TransportError

log = logging.getLogger("ps_trainer")


def run(job: Job) -> Literal["finished", "stopped"]:
    check_freeze(job.config, job.net.state)
    partitions, go_back = Partitions(job.config), None
    job.cluster.form()
    while True:
        try:
            _restored_loop(job, partitions, go_back).run()
        except GoBack as request:
            go_back = request
        except TransportError as error:
            go_back = None
            job.cluster.form(after=error)
        except Stopped:
            log.info("stopped; the same command goes on from here")
            return "stopped"
        else:
            partitions.warn_of_late_files()
            return "finished"


def _restored_loop(job: Job, partitions: Partitions, go_back: GoBack | None) -> PassLoop:
    if go_back:
        job.monitor.event("rollback" if go_back.leave_out else "fallback", go_back.reason, go_back.leave_out)
    restored = restore(job, provisional=go_back is None)
    commits = Commits(job, restored)
    last = commits.record
    if go_back and go_back.leave_out:
        commits.roll_back(restored, go_back.leave_out, go_back.reason)
    elif restored.checkpoint != (last.provisional or last.checkpoint):
        reason = go_back.reason if go_back else "a later checkpoint is damaged"
        commits.record = resume.going_back(last, restored.checkpoint, reason)
        commits.commit()
    through = commits.record.through
    if not commits.record.provisional and (gap := resume.gap(job.config, commits.record)):
        job.monitor.event("skip", gap, None)
        commits.record = resume.going_back(commits.record, restored.checkpoint, gap)
        commits.commit()
        through = restored.chain[-1].pass_  # what was published after it is not trained again
    job.history.rewind(through.end if through else 0)
    if not next(passes_from(job.config.passes, resume.next_minute(commits.record)), None):
        log.info("all of passes.days is trained already; make it longer to go on")
    return PassLoop(job, partitions, restored.standing, commits)
