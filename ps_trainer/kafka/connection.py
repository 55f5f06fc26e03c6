"""A topic's address and the options of the Kafka client, whose values reach no message or log."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from ps_trainer import variables
from ps_trainer.errors import UserError
from ps_trainer.storage import mask

T = TypeVar("T")

_URL = re.compile(r"kafka://(?P<brokers>[\w.:,\[\]-]+)/(?P<topic>[\w.-]+)/?", re.ASCII)
_OPTION = re.compile(r"(?P<key>[a-z][a-z0-9._]*)=(?P<value>.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_DEFAULTS = {
    "client.id": "ps-trainer",
    "group.id": "ps-trainer",  # The client demands one. No group is joined, and no offset is stored in it.
    "fetch.queue.backoff.ms": "10",  # The default of a second would slow down catching up.
    "reconnect.backoff.max.ms": "2000",
}
_FIXED = {
    "isolation.level": "read_committed",
    "enable.auto.commit": "false",
    "enable.partition.eof": "true",
    "allow.auto.create.topics": "false",
    "log_level": "0",  # The client's own log cannot be masked: with a Python logger, closing it may hang.
}


class Connection:
    def __init__(self, url: str, options: Sequence[str]) -> None:
        if not (match := _URL.fullmatch(url)):
            raise UserError(
                "write the topic as kafka://HOST:PORT/TOPIC, with commas between several brokers. "
                "A login goes into --option sasl.username=... and --option sasl.password=..."
            )
        self.url, self.topic, self._brokers = url, match["topic"], match["brokers"]
        self._options = dict(map(_parse, options))
        self.reset = self._options.pop("auto.offset.reset", "error")
        """`latest` starts a new folder at the topic's end, and `earliest` accepts that messages are gone."""
        if self.reset not in ("earliest", "latest", "error"):
            raise UserError("--option auto.offset.reset: choose earliest or latest")
        if "debug" in self._options:
            raise UserError("--option debug: the client's log could show credentials; try them with kcat")
        for key, value in _FIXED.items():
            if self._options.get(key, value).lower() != value:
                raise UserError(f"--option {key}: is always {value}; leave it out")
        self.last_error: KafkaError | None = None
        """Why a client last failed to reach a broker. A request's own error says only that it timed out."""

    def open(self, client: Callable[[dict[str, Any]], T]) -> T:
        own = {"auto.offset.reset": "error", "error_cb": self._note}
        try:
            return client({"bootstrap.servers": self._brokers} | _DEFAULTS | self._options | _FIXED | own)
        except KafkaException as error:
            raise UserError(f"--option: {self.describe(error.args[0])}") from None
        except (TypeError, ValueError) as error:  # for the options that take a Python object
            raise UserError(f"--option: {self._mask(str(error))}") from None

    def describe(self, error: KafkaError) -> str:
        return self._mask(error.str())

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # It follows each other error, and names no cause.
            self.last_error = error

    def _mask(self, text: str) -> str:
        return mask(text, options=self._options)


def _parse(option: str) -> tuple[str, str]:
    if not (match := _OPTION.fullmatch(option)):  # It is not quoted, since it may be a password.
        raise UserError("--option: write KEY=VALUE, such as security.protocol=ssl")

    def read(variable: re.Match[str]) -> str:
        try:
            return variables.value_of(variable[1], match["key"])
        except UserError:
            raise UserError(f"--option {match['key']}: the variable {variable[1]} is not set") from None

    return match["key"], _VARIABLE.sub(read, match["value"])
