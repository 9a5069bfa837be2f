// Swaps each figure's image for inline SVG, in the layout that suits its room and the page's theme.
// A live figure also gets sliders over the frames that Python drew.
document.querySelectorAll(".mb-figure:has([data-narrow-below] picture)").forEach((figure) => {
  const make = (tag, css, properties) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.style.cssText = css;
    return element;
  };
  const room = figure.querySelector(".mb-picture");
  const [image, source] = [room.querySelector("img"), room.querySelector("source")];
  const layouts = [image.src, source?.srcset].filter(Boolean).map((address, narrow) => {
    const bytes = Uint8Array.from(atob(address.split(",")[1]), (c) => c.charCodeAt(0));
    const text = new TextDecoder().decode(bytes);
    const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
    const drawing = document.adoptNode(svg);
    const most = drawing.getAttribute("width") * (narrow ? 1.3 : 1);
    drawing.style.cssText = `display:block;width:100%;max-width:${most}px;height:auto`;
    drawing.setAttribute("role", "img");
    drawing.setAttribute("aria-label", image.alt);
    return drawing;
  });
  const json = figure.querySelector('script[type="application/json"]');
  const live = json && JSON.parse(json.textContent);
  const caption = figure.querySelector("figcaption");
  const longest = Math.max(...(live?.controls ?? []).flatMap((x) => x.labels.map((y) => y.length)));
  const sliders = live ? live.controls.map(addSlider) : [];
  let layout;
  let held; // what a click has picked. Until it is clicked again, hovering picks nothing else.

  function addSlider({ name, labels, start, still }) {
    const row = make("div", "display:flex;gap:0.4em;align-items:center;margin:0.3em 0;max-width:34em");
    const label = make("label", "display:flex;flex:1;gap:0.5em;align-items:center;min-width:0;margin:0");
    const input = make("input", "flex:1;min-width:0;height:2em", { type: "range" });
    Object.assign(input, { max: labels.length - 1, value: start, oninput: show });
    input.setAttribute("aria-label", name);
    const value = make("span", `min-width:${longest}ch;white-space:nowrap`);
    label.append(make("span", "min-width:4em", { textContent: name }), input, value);
    const buttons = [["Previous", "‹", -1], ["Next", "›", 1]].map(([verb, textContent, step]) => {
      const css = "flex:none;width:36px;height:36px;padding:0;font-size:20px;line-height:1;" +
        "color:inherit;background:none;border:1px solid #8a8f98;border-radius:6px;" +
        "cursor:pointer;touch-action:manipulation";
      const button = make("button", css, { type: "button", textContent, title: `${verb} ${name}` });
      button.setAttribute("aria-label", button.title);
      button.onclick = () => move(input.valueAsNumber + step);
      return button;
    });
    // JupyterLab would take the arrow keys, Enter and Space for its own shortcuts.
    row.dataset.lmSuppressShortcuts = "true";
    row.onkeydown = (event) => event.stopPropagation();
    row.append(label, ...buttons);
    caption.before(row);
    // On paper, a slider that nobody has moved stands where the still picture does.
    addEventListener("beforeprint", () => {
      if (input.valueAsNumber !== start) return;
      move(still);
      addEventListener("afterprint", () => move(start), { once: true });
    });
    function move(to) {
      input.value = to;
      show();
    }
    return { input, value, labels, buttons };
  }

  function show() {
    let index = 0;
    for (const { input, value, labels, buttons } of sliders) {
      index = index * labels.length + input.valueAsNumber;
      value.textContent = labels[input.value];
      input.setAttribute("aria-valuetext", value.textContent);
      [0, labels.length - 1].forEach((end, i) => {
        // A button that is really disabled would drop the keyboard's focus.
        buttons[i].setAttribute("aria-disabled", input.valueAsNumber === end);
        buttons[i].style.opacity = input.valueAsNumber === end ? 0.4 : 1;
      });
    }
    const frame = live.frames[index];
    const [svg, runs] = [layouts[layout], frame.runs[layout]];
    let drawing = "";
    for (let i = 0; i < runs.length; i += 2) drawing += live.shapes.slice(runs[i], runs[i + 1]).join("");
    svg.querySelector("g").innerHTML = drawing;
    svg.setAttribute("aria-label", frame.alt);
    if (caption.textContent !== frame.caption) caption.textContent = frame.caption;
  }

  function fit() {
    const width = room.clientWidth;
    const best = width && width < room.dataset.narrowBelow ? layouts.length - 1 : 0;
    if (best === layout) return;
    layout = best;
    room.replaceChildren(layouts[layout]);
    if (live) show();
  }

  function point({ type, buttons, clientX, clientY }) {
    // Not the event's target, which for a finger stays the shape that it first touched.
    const under = document.elementsFromPoint(clientX, clientY);
    const pick = under.find((shape) => shape.dataset.pick)?.dataset.pick;
    if (pick === undefined || (held !== undefined && !buttons)) return;
    if (type === "pointerdown") held = pick === held ? undefined : pick;
    else if (held !== undefined) held = pick;
    if (pick === sliders[0].input.value) return;
    sliders[0].input.value = pick;
    show();
  }

  if (live) {
    figure.classList.add("mb-live");
    caption.setAttribute("aria-live", "polite");
    room.onpointermove = room.onpointerdown = point;
    room.style.touchAction = "pan-y pinch-zoom";
    const style = `${live.style}.mb-live text{pointer-events:none}`;
    for (const svg of layouts) svg.querySelector("style").textContent = style;
  }
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(room);
});
