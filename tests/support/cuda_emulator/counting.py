"""What the emulated GPU was asked to do: a process that has EMULATED_LOG writes it there."""

from dataclasses import dataclass


@dataclass
class Launch:
    how: str
    """`launch`, `graph`, or `replay` for each kernel of that graph."""
    kernel: str
    blocks: int
    threads: int
    moved: int
    """The bytes of device memory that its threads load and store, if it was built to count them."""
    on_tensor_cores: int
    """The multiplications that its matrix instructions make, with those of padding."""


def read(log):
    lines = (line.split(",") for line in log.read_text().splitlines())
    return [Launch(how, kernel, *map(int, numbers)) for how, kernel, *numbers in lines]


def last_whole_layer(launches):
    """From one attention up to the next."""
    *_, first, stop = (n for n, launch in enumerate(launches) if "rotate" in launch.kernel)
    return launches[first:stop]
