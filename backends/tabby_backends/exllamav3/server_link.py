"""The model's side of the messages to the server."""

from tabby_backends.exllamav3.messages import Event, EventName, MaskQuestion, Order, Report
from tabby_core.stepping.model_process import Questions


class ServerLink:
    """Collects the events of a step, and exchanges them for the server's next order."""

    questions: Questions

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._order: Order | None = None
        self._awaits_order = False
        self._moved: set[int] = set()  # The jobs that have had an event since the last report.

    def tell(self, number: int, name: EventName, *arguments: object) -> None:
        self._events.append((number, name, arguments))
        self._moved.add(number)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def report(self, cached_tokens: int) -> None:
        """Send the events. The order that answers them can be taken later."""
        self.questions.ask(Report(self.take_events(), cached_tokens))
        self._awaits_order = True
        self._moved.clear()

    def _coming_order(self) -> Order | None:
        """Return the order that answers the last report, unless it has been taken. This waits for the server."""
        if self._awaits_order:
            self._order = self.questions.reply()
            self._awaits_order = False
        return self._order

    def take_order(self) -> Order | None:
        order = self._coming_order()
        self._order = None
        return order

    def mask_of(self, number: int) -> bytes | None:
        """Return the tokens that a job's grammar allows next: from the order if that still holds, or else by asking."""
        order = self._coming_order()
        if order and number in order.outlooks and number not in self._moved:
            return order.outlooks[number].mask
        self.questions.ask(MaskQuestion(self.take_events(), number))
        mask: bytes | None = self.questions.reply()
        return mask


class RemoteController:
    """Stands for a job's controller, which is in the server."""

    def __init__(self, number: int, server: ServerLink) -> None:
        self._number = number
        self._server = server
        self._mask: bytes | None = None
        self._has_mask = False

    def set_mask(self, mask: bytes | None) -> None:
        self._mask, self._has_mask = mask, True

    def mask(self) -> bytes | None:
        if not self._has_mask:
            self.set_mask(self._server.mask_of(self._number))
        return self._mask

    def accept(self, token_id: int) -> None:
        self._has_mask = False
        self._server.tell(self._number, "accept", token_id)

    def rewind(self, count: int) -> None:
        self._has_mask = False
        self._server.tell(self._number, "rewind", count)
