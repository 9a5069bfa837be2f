"""The colours of every figure: Okabe and Ito's, which colour-blind readers can tell apart."""

BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PINK, YELLOW, GREY = "#56b4e9", "#cc79a7", "#f0e442", "#8a8f98"
INK, FAINT, PAPER = "#1f2328", "#e4e7eb", "#ffffff"
MUTED = "#59606a"

A, B, C = BLUE, ORANGE, GREEN
LOAD, MULTIPLY, STORE = SKY, GREEN, RED
CYCLE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)


def tint(colour: str, strength: float = 0.3) -> str:
    """`colour`, thinned with white."""
    channels = (int(colour[i : i + 2], 16) for i in (1, 3, 5))
    return "#" + "".join(f"{round(255 - (255 - value) * strength):02x}" for value in channels)


def ink_on(colour: str) -> str:
    """Dark or white text, whichever reads better on `colour`."""
    red, green, blue = (int(colour[i : i + 2], 16) for i in (1, 3, 5))
    return INK if 0.299 * red + 0.587 * green + 0.114 * blue > 125 else PAPER
