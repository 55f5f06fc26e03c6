"""Reads all Kafka partitions of a topic from given positions, and never passes over a message."""

import logging
import time
from collections import defaultdict
from threading import Event
from typing import NamedTuple, Self

import msgspec
import xxhash
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec

from ps_trainer.errors import Failure, OutageError, UserError
from ps_trainer.kafka.connection import Connection

log = logging.getLogger("ps_trainer")

POLL_SECONDS, REQUEST_SECONDS = 0.25, 5.0
FIRST_ANSWER_SECONDS = 10.0  # after which an address that has never answered is taken to be wrong
_BATCH_MESSAGES = 10_000
# A broker that restarts can fail a login too, so one that has worked before is tried again.
_FAILED_LOGINS = {KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED}
_REFUSALS = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
}
_UNREADABLE = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}
_GO_ON = "run once with --option auto.offset.reset=earliest"


class Position(msgspec.Struct, frozen=True):
    """How far a Kafka partition was read. The journal stores it under these field names."""

    offset: int  # the next to read
    last: tuple[int, str] | None = None  # the offset and checksum of the last message that was read


class Batch(NamedTuple):
    messages: dict[int, list[Message]]  # by Kafka partition
    positions: dict[int, Position]  # of all Kafka partitions, after these messages
    time: float
    ends: dict[int, int]  # the offsets at which they ended at that time, with open transactions


class TopicReader:
    """`is_proven` says that the address has worked before, so that even its first silence is an outage."""

    def __init__(
        self, connection: Connection, positions: dict[int, Position], stopping: Event, is_proven: bool
    ) -> None:
        self._connection, self._topic, self._stopping = connection, connection.topic, stopping
        self._positions, self._is_proven = dict(positions), is_proven
        self._admin = connection.open(AdminClient)
        self._consumer: Consumer | None = None
        self._first_ends: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_consumer()

    @property
    def has_reached_first_ends(self) -> bool:
        """Whether it has read all that was committed when it last began to read the topic."""
        return all(self._positions[number].offset >= end for number, end in self._first_ends.items())

    def read(self) -> Batch | None:
        """The messages of a short while, which may be none. Waits out an outage, or gives None on a stop."""
        began, is_reported = time.monotonic(), False
        while not self._stopping.is_set():
            try:
                batch = self._read()
            except KafkaException as exception:
                # The client may have moved past messages, so a new one starts from the positions.
                self._close_consumer()
                cause, waited = self._cause(exception.args[0]), time.monotonic() - began
                if not self._is_proven and waited >= FIRST_ANSWER_SECONDS:
                    raise OutageError(
                        f"{self._connection.url} does not answer: {cause}; "
                        "check the address, and --option security.protocol"
                    ) from None
                if self._is_proven and not is_reported and waited >= REQUEST_SECONDS:
                    is_reported = True
                    log.warning("waiting for %s to answer again (%s)", self._connection.url, cause)
                time.sleep(POLL_SECONDS)
            else:
                if is_reported:
                    log.info("%s answers again", self._connection.url)
                return batch
        return None

    def _close_consumer(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()

    def _read(self) -> Batch:
        if self._consumer is None:
            self._consumer = self._connection.open(Consumer)
            self._start(self._consumer)
        messages, positions = defaultdict[int, list[Message]](list), dict(self._positions)
        reached = []
        for message in self._consumer.consume(_BATCH_MESSAGES, POLL_SECONDS):
            if _is_end(message):  # The last offsets may be those of transactions, which yield no message.
                reached.append(_place(message))
            else:
                messages[_place(message)[0]].append(message)
        for number, own in messages.items():
            offset = _place(own[-1])[1]
            positions[number] = Position(offset + 1, (offset, _checksum(own[-1])))
        for number, offset in reached:
            positions[number] = Position(max(offset, positions[number].offset), positions[number].last)
        now, ends = time.time(), self._offsets(OffsetSpec.latest())
        if ends.keys() != positions.keys() or any(ends[each] < positions[each].offset for each in ends):
            raise KafkaException(KafkaError(KafkaError._OUTDATED, "its Kafka partitions have changed"))
        self._positions, self._connection.last_error = positions, None
        return Batch(messages, positions, now, ends)

    def _start(self, consumer: Consumer) -> None:
        """Checks that the topic still goes on from the positions, and has the consumer read from there."""
        url, reset = self._connection.url, self._connection.reset
        starts = self._offsets(OffsetSpec.earliest())
        committed = self._offsets(OffsetSpec.latest(), IsolationLevel.READ_COMMITTED)
        self._is_proven, positions = True, self._positions
        if not positions:
            first = committed if reset == "latest" else starts
            positions = {number: Position(offset) for number, offset in first.items()}
        elif not self._is_same_topic(consumer, starts):
            problem = f"{url} is not the topic that was read before: it was made again, or has lost its end"
            if reset != "earliest":
                raise UserError(
                    f"{problem}. To add all that it holds now, {_GO_ON}; or else choose another --out"
                )
            log.warning("%s. It is read from its start", problem)
            positions = {number: Position(offset) for number, offset in starts.items()}
        positions = {number: positions.get(number, Position(0)) for number in starts}
        for number, start in starts.items():
            if (offset := positions[number].offset) < start:
                problem = (
                    f"{url}: offsets {offset:,} to {start - 1:,} of Kafka partition {number} "
                    "were deleted before they were read"
                )
                if reset != "earliest":
                    raise UserError(
                        f"{problem}. Raise the topic's retention; to go on without them, {_GO_ON}"
                    )
                log.warning("%s", problem)
                positions[number] = Position(start)
        self._positions, self._first_ends = positions, committed
        self._assign(consumer, {number: position.offset for number, position in positions.items()})

    def _is_same_topic(self, consumer: Consumer, starts: dict[int, int]) -> bool:
        """Reads each Kafka partition's last message again. Not every broker gives its topics an id."""
        ends, positions = self._offsets(OffsetSpec.latest()), self._positions
        if any(ends.get(number, 0) < position.offset for number, position in positions.items()):
            return False
        lasts = {
            number: position.last
            for number, position in positions.items()
            if position.last and position.last[0] >= starts[number]
        }
        self._assign(consumer, {number: offset for number, (offset, _) in lasts.items()})
        while lasts:
            if (message := consumer.poll(2 * REQUEST_SECONDS)) is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            is_end, (number, offset) = _is_end(message), _place(message)
            if last := lasts.pop(number, None):
                consumer.incremental_unassign([TopicPartition(self._topic, number)])
                # Compaction may have removed that message, and then a later one comes first.
                if not is_end and offset < positions[number].offset and (offset, _checksum(message)) != last:
                    return False
        return True

    def _assign(self, consumer: Consumer, offsets: dict[int, int]) -> None:
        consumer.assign([TopicPartition(self._topic, *each) for each in offsets.items()])

    def _offsets(
        self, which: OffsetSpec, isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED
    ) -> dict[int, int]:
        """Asks for an offset of each Kafka partition that the topic has now."""
        self._admin.poll(0)  # The client keeps its errors until then.
        topics = self._admin.describe_topics(TopicCollection([self._topic]), request_timeout=REQUEST_SECONDS)
        asked = {
            TopicPartition(self._topic, each.id): which for each in topics[self._topic].result().partitions
        }
        answers = self._admin.list_offsets(asked, isolation_level=isolation, request_timeout=REQUEST_SECONDS)
        return {each.partition: answer.result().offset for each, answer in answers.items()}

    def _cause(self, error: KafkaError) -> str:
        """Puts an error into words, and raises it if waiting would not help."""
        self._admin.poll(0)
        if error.code() in (KafkaError._TIMED_OUT, KafkaError._TRANSPORT):
            error = self._connection.last_error or error
        url, cause = self._connection.url, self._connection.describe(error)
        if error.code() in _REFUSALS or (error.code() in _FAILED_LOGINS and not self._is_proven):
            raise UserError(
                f"{url}: {cause}; check the --option values, and that this login may read the topic "
                "and describe the group that group.id names (ps-trainer by default)"
            ) from None
        if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART and not self._is_proven:
            raise UserError(f"{url}: there is no such topic; correct its name, or create it") from None
        if error.code() in _UNREADABLE:
            raise Failure(f"{url}: the next messages cannot be read: {cause}") from None
        return cause


def _is_end(message: Message) -> bool:
    """Whether this is the client's notice that it has reached the end of a Kafka partition. Raises errors."""
    if (error := message.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
        raise KafkaException(error)
    return error is not None


def _place(message: Message) -> tuple[int, int]:
    return message.partition() or 0, message.offset() or 0


def _checksum(message: Message) -> str:
    return xxhash.xxh3_64_hexdigest(b"%d %b" % (message.timestamp()[1], message.value() or b""))
