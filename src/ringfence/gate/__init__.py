"""Tools on the host, reached only with a grant."""

from ringfence.gate.binding import MAX_REQUEST, Binding
from ringfence.gate.checks import beneath, mail_to
from ringfence.gate.gate import Gate
from ringfence.gate.grants import Grant

__all__ = ["MAX_REQUEST", "Binding", "Gate", "Grant", "beneath", "mail_to"]
