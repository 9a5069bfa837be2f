"""What makes a drawing hard to read, found from its shapes or in a browser."""

from itertools import takewhile

from matmul_book.figures.canvas import NARROW_WIDTH, WIDTH
from matmul_book.figures.palette import PAPER, contrast
from matmul_book.figures.shapes import SMALLEST, Box, Dot, Path, Text

LEAST_CONTRAST = 3.8  # WCAG asks 4.5 of body text and 3 of graphics; half-strength tints give this

DARK, LIGHT = "rgb(22, 25, 30)", "rgb(255, 255, 255)"

FIGURE_BACKGROUNDS = """[...document.querySelectorAll("[data-narrow-below] > svg > rect")]
    .map((paper) => getComputedStyle(paper).fill)"""

# The same faults as `faults` finds, with the browser's own fonts and the page's own room.
FIGURE_FAULTS = """async () => {
  for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame);
  const found = [];
  for (const room of document.querySelectorAll(".mb-picture")) {
    if (!room.checkVisibility()) continue;
    if (room.scrollWidth > room.clientWidth + 1) found.push("scrolls sideways");
    const svg = room.querySelector("svg");
    if (!svg) continue;
    const frame = svg.getBoundingClientRect();
    const scale = frame.width / svg.viewBox.baseVal.width;
    const texts = [...svg.querySelectorAll("text")].filter((x) => x.textContent).map((text) => {
      const { left, right, top, bottom } = text.getBoundingClientRect();
      const size = scale * text.getAttribute("font-size");
      return { words: text.textContent, left, right, size, middle: (top + bottom) / 2 };
    });
    texts.forEach((a, i) => {
      if (a.size < 9.5) found.push(`${a.size} px: ${a.words}`);
      if (a.left < frame.left - 1 || a.right > frame.right + 1) found.push(`cut off: ${a.words}`);
      for (const b of texts.slice(i + 1)) {
        const level = Math.abs(a.middle - b.middle) < (a.size + b.size) / 2 - 1;
        if (level && a.left < b.right - 1 && b.left < a.right - 1) {
          found.push(`overlap: ${a.words} and ${b.words}`);
        }
      }
    });
  }
  return found;
}"""

# The start of each listing or table that runs past its own box or the page's text.
CUT_OFF = """() => {
  const edge = document.querySelector("article").getBoundingClientRect().right + 1;
  const cut = (x) => x.scrollWidth > x.clientWidth + 1 || x.getBoundingClientRect().right > edge;
  return [...document.querySelectorAll("article :is(pre, table)")]
    .filter((x) => x.checkVisibility() && cut(x)).map((x) => x.textContent.slice(0, 60));
}"""


def bounds(shape):
    """Left, top, right and bottom."""
    if isinstance(shape, Text):
        return shape.span[0], shape.y - shape.size / 2, shape.span[1], shape.y + shape.size / 2
    if isinstance(shape, Box):
        return shape.x, shape.y, shape.x + shape.width, shape.y + shape.height
    if isinstance(shape, Dot):
        x, y, radius, _ = shape
        return x - radius, y - radius, x + radius, y + radius
    xs, ys = zip(*shape.points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def covers(shape, x, y):
    if isinstance(shape, Box):
        return shape.x < x < shape.x + shape.width and shape.y < y < shape.y + shape.height
    edges = zip(shape.points, shape.points[1:], strict=False)
    crossed = (
        (ay > y) != (by > y) and x < ax + (y - ay) * (bx - ax) / (by - ay)
        for (ax, ay), (bx, by) in edges
    )
    return sum(crossed) % 2


def faults_of_layout(canvas):
    found, areas, texts = [], [], []
    for shape in canvas.shapes:
        left, top, right, bottom = box = bounds(shape)
        if min(left, top, canvas.width - right, canvas.height - bottom) < -0.1:
            found.append(f"cut off: {shape}")
        if isinstance(shape, Text) and shape.text:
            texts.append((shape.text, box))
            middle = (left + right) / 2, shape.y
            under = next((x.fill for x in reversed(areas) if covers(x, *middle)), PAPER)
            if shape.size < SMALLEST:
                found.append(f"too small: {shape.text}")
            if contrast(shape.fill, under) < LEAST_CONTRAST:
                found.append(f"too faint: {shape.text}, {shape.fill} on {under}")
        elif isinstance(shape, Box | Path) and shape.fill != "none":
            areas.append(shape)
    texts.sort(key=lambda text: text[1][1])
    for i, (one, a) in enumerate(texts):
        for other, b in takewhile(lambda text, a=a: text[1][1] < a[3] - 0.1, texts[i + 1 :]):
            if a[0] < b[2] and b[0] < a[2]:
                found.append(f"overlap: {one} and {other}")
    return found


def faults(figure):
    """All that is cut off, overlaps, or is too small or faint, in either layout or theme."""
    layouts = figure.canvas.layouts
    found = [f"{x.width:.0f} px, {fault}" for x in layouts for fault in faults_of_layout(x)]
    if layouts[0].width > WIDTH:
        found.append("too wide for a page")
    if layouts[-1].width > NARROW_WIDTH:
        found.append("too wide for a phone: draw it with both_layouts")
    return found
