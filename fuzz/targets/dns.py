"""DNS: the name that is checked is the one that is answered, and an answer amplifies nothing."""

from ringfence.network import dns


def seeds() -> list[bytes]:
    return [b"\0\7\1\0\0\1" + bytes(6) + b"\7example\3com\0\0\1\0\1"]


def check(data: bytes) -> None:
    if (query := dns.parse(data)) is None:
        return
    labels = query.name.encode().split(b".") if query.name else []
    spelt = b"".join(bytes([len(label)]) + label for label in labels)
    assert query.question[:-2] == spelt + b"\0" + query.kind.to_bytes(2)
    answer = dns.answer(query, bytes(4))
    assert answer[:2] == data[:2] and len(answer) <= len(data) + 16
    assert dns.parse(answer) is None  # Two resolvers can't be set talking to each other.
