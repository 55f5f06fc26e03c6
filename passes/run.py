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
from passes.inputs.partitions import Partitions
from passes.loop import GoBack, PassLoop, Stopped
from passes.schedule import passes_from
from passes.state import TrainerState
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.errors import OutageError
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.wire.transport import TransportError

log = logging.getLogger("ps_trainer")


def run(
    config: Config,
    net: DenseNet,
    cluster: Cluster,
    dispatcher: Dispatcher,
    committer: Committer,
    monitor: Monitor,
) -> Literal["finished", "stopped"]:
    net.try_export()
    check_freeze(config, net.state)
    restorer = Restorer(config, committer.output, committer.donefile, cluster, net, monitor)
    training = Training(config, dispatcher, net.state, committer.output, monitor)
    partitions, go_back = Partitions(config, on_late=partial(_warn_of_late_files, committer, monitor)), None
    cluster.form()
    while True:
        try:
            state = _restore(config, restorer, committer, monitor, go_back)
            training.start_from(state)
            PassLoop(config, state, partitions, training, committer, cluster, monitor).run()
        except GoBack as request:
            go_back = request
            monitor.event("rollback" if request.leave_out else "fallback", request.reason, request.leave_out)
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
            partitions.warn_of_late_files(state.partitions)
            return "finished"


def _warn_of_late_files(committer: Committer, monitor: Monitor, text: str, pass_: Pass) -> None:
    """Offers a rollback only if retention has left a checkpoint from before the pass."""
    committer.finish()
    earlier = next((ref for ref in committer.donefile.checkpoints() if ref.pass_.end <= pass_.start), None)
    if earlier and committer.output.exists(earlier.path):
        command = f"ps-trainer rollback {shlex.quote(committer.output.url)} --to {earlier.pass_}"
        text += f". Or stop the job now, and train the pass again after `{command}`"
    monitor.event("warning", text)


def _restore(
    config: Config, restorer: Restorer, committer: Committer, monitor: Monitor, go_back: GoBack | None
) -> TrainerState:
    """Fills the servers, and commits a record if they now stand elsewhere than the last one says."""
    restored = restorer.restore(provisional=go_back is None)
    committer.start_from(restored)
    if go_back and go_back.leave_out:
        committer.roll_back(restored, go_back.leave_out, go_back.reason)
    committer.note_restore(restored.checkpoint, go_back.reason if go_back else None)
    if not committer.last.provisional and (gap := resume.gap(config.passes, committer.last)):
        monitor.event("skip", gap)
    if not next(passes_from(config.passes, resume.next_minute(committer.last)), None):
        log.info("all of passes.days is trained already; make it longer to go on")
    restored.state.rollbacks = committer.last.rollbacks
    return restored.state
