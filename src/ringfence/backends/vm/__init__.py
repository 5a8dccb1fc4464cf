"""Back ends that run the guest on a kernel of its own, under a program called the monitor."""
