"""What runs between the caller and a `native` sandbox. Valid on Python 3.9, like the guest."""

HOSTNAME = "sandbox"
