"""What kernels need to know of a GPU."""

from dataclasses import dataclass

# Work is cut as if for this many processors, whatever the chip has, so sums keep their order.
PROCESSORS = 128


@dataclass(frozen=True)
class Chip:
    """A kind of GPU, such as "sm_90" or "gfx942". `shared_bytes` is what one program may use."""

    name: str
    shared_bytes: int
    is_interpreted: bool = False

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def target(self) -> tuple[str, str | int, int]:
        """As Triton names it: its back end, its architecture, and the threads of a warp."""
        if self.is_amd:
            return "hip", self.name, 64 if self.name.startswith("gfx9") else 32
        return "cuda", int(self.name.removeprefix("sm_")), 32

    @property
    def has_tf32(self) -> bool:
        return not self.is_amd or self.name == "gfx942"

    @property
    def stages(self) -> int:
        """How many steps of a product have their operands in shared memory at once."""
        return 2 if self.is_amd else 3


# Tiled like an H100.
INTERPRETER = Chip("interpreter", 232_448, is_interpreted=True)
