"""A run from start to end. It restores the servers and runs the pass loop, again each time that goes back."""

import logging
import shlex
from functools import partial
from typing import Literal

from passes.commit import resume
from passes.commit.committer import Committer
from passes.commit.dense_net import DenseNet
from passes.commit.restore import Restorer
from passes.execution.cluster import Cluster
from passes.execution.dispatch import Dispatcher
from passes.execution.rates import check_freeze
from passes.execution.training import Training
from passes.inputs.identity import refuse_other_data
from passes.inputs.late import LateFiles
from passes.inputs.partitions import Partitions
from passes.loop import GoBack, PassLoop, Stopped
from passes.requests import Requested, RequestWatcher
from passes.schedule import passes_from
from passes.state import TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.erased import unquoted
from ps_trainer.errors import OutageError
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.storage import redact
from ps_trainer.wire.messages import Unload
from ps_trainer.wire.transport import TransportError

log = logging.getLogger("ps_trainer")


def run(
    config: Config,
    net: DenseNet,
    cluster: Cluster,
    dispatcher: Dispatcher,
    committer: Committer,
    requests: RequestWatcher,
    monitor: Monitor,
) -> Literal["finished", "stopped"]:
    refuse_other_data(config, committer.output, committer.last)
    net.try_export()
    check_freeze(config, net.state)
    restorer = Restorer(config, committer.output, committer.donefile, cluster, net, monitor)
    training = Training(config, cluster, dispatcher, net, committer.output, monitor)
    on_late = partial(_warn_of_late_files, committer, monitor)
    partitions, go_back = Partitions(config, on_late=on_late), None
    is_first, has_reopened = True, False
    cluster.form()
    while True:
        try:
            # The guard's rollback comes first, since it is not committed yet.
            if requests.has_arrived and not go_back:
                _carry_out(requests, cluster, committer, monitor)
                partitions = Partitions(config, on_late=on_late)
            state = _restore(config, restorer, committer, monitor, go_back, partitions.late_files)
            if is_first:  # what a failed save has left may be all the room that there is
                committer.remove_unretained()
                is_first = False
            training.start_from(state)
            PassLoop(config, state, partitions, training, committer, cluster, requests, monitor).run()
            committer.publish_reopened(state)
        except GoBack as request:
            go_back = request
            monitor.event("rollback" if request.leave_out else "fallback", request.reason, request.leave_out)
        except Requested:
            go_back = None
        except TransportError as error:
            go_back = None
            cluster.form(after=error)
        except (Stopped, OutageError) as ending:
            if not cluster.supervisor.stopping.is_set():
                raise
            if isinstance(ending, OutageError):
                log.warning("what was trained since the last commit is not saved: %s", ending)
            log.info("stopped; the same command goes on from here")
            return "stopped"
        else:
            waiting = partitions.find_waiting_files(state.partitions, resume.left_out_files(committer.last))
            if waiting and not has_reopened and _reopen(config, committer, partitions, state):
                go_back, has_reopened = None, True
                continue
            for late in waiting:
                _warn_of_late_files(committer, monitor, _awaits_a_pass(late), late.partition.pass_)
            if not state.finished and not next(
                passes_from(config.passes, resume.next_minute(committer.last)), None
            ):
                log.info("all of passes.days is trained already; make it longer to go on")
            return "finished"


def _carry_out(requests: RequestWatcher, cluster: Cluster, committer: Committer, monitor: Monitor) -> None:
    cluster.ask_servers(Unload())  # a rollback needs the memory for the keys that it publishes
    with requests.handling(), monitor.interrupted("a command's request to be carried out"):
        for result in committer.carry_out_requests(partial(monitor.pausing_logs, unquoted)):
            log.info("%s%s", "refused: " * bool(result.exit_status), result.text.replace("\n", " "))


def _reopen(config: Config, committer: Committer, partitions: Partitions, state: TrainerState) -> bool:
    """No pass is left to take late files, so the job goes back by one checkpoint, if that loses no row."""
    (first, end), last = config.passes.span, committer.last.checkpoint
    if not last or last.pass_.end != end:
        return False
    earlier = next((ref for ref in committer.donefile.checkpoints() if ref.pass_.end < last.pass_.end), None)
    if earlier:
        start = earlier.pass_.end
        is_possible = start >= first and committer.output.exists(earlier.path)
    else:  # the job would begin anew, and the source of a warm start may have changed since
        start = min(each.start for each in state.partitions.values())
        is_possible = start == first and not config.warm_start
    if not is_possible or not partitions.is_intact(state.partitions, start, last.pass_.end):
        return False
    log.info("%s, so pass %s is trained again with them", resume.FOR_LATE_FILES, last.pass_)
    committer.reopen(earlier)
    return True


def _awaits_a_pass(late: LateFiles) -> str:
    names = redact(late.files[0].path) + f" and {len(late.files) - 1} more" * (len(late.files) > 1)
    return (
        f"{names} landed after pass {late.partition.pass_}, and no pass of this run is left. "
        "The next pass trains the new rows, once passes.days is longer"
    )


def _warn_of_late_files(committer: Committer, monitor: Monitor, text: str, pass_: Pass) -> None:
    """Offers a rollback only if retention has left a checkpoint from before the pass."""
    committer.finish()
    earlier = next((ref for ref in committer.donefile.checkpoints() if ref.pass_.end <= pass_.start), None)
    if earlier and committer.output.exists(earlier.path):
        command = f"ps-trainer rollback {shlex.quote(committer.output.url)} --to {earlier.pass_}"
        text += f". Or have the pass trained again with `{command}`"
    monitor.event("warning", text)


def _restore(
    config: Config,
    restorer: Restorer,
    committer: Committer,
    monitor: Monitor,
    go_back: GoBack | None,
    late_files: list[str],
) -> TrainerState:
    """Fills the servers, and commits a record if they now stand elsewhere than the last one says."""
    restored = restorer.restore(provisional=go_back is None)
    committer.start_from(restored)
    if go_back and go_back.leave_out:
        committer.roll_back(restored, go_back.leave_out, go_back.reason, late_files)
    committer.note_restore(restored.checkpoint, go_back.reason if go_back else None)
    if not committer.last.provisional and (gap := resume.gap(config.passes, committer.last)):
        monitor.event("skip", gap)
    restored.state.rollbacks = committer.last.rollbacks
    return restored.state
