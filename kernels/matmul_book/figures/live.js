// Swaps a figure's still picture for sliders over the frames that Python drew.
document.querySelectorAll(".mb-figure:not(.mb-live)").forEach((figure) => {
  const json = figure.querySelector('script[type="application/json"]');
  if (!json) return;
  figure.classList.add("mb-live");
  const { shapes, frames, controls } = JSON.parse(json.textContent);
  const image = figure.querySelector("img");
  const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (c) => c.charCodeAt(0));
  const text = new TextDecoder().decode(bytes);
  const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  image.replaceWith(svg);
  svg.style.cssText = `${image.style.cssText};height:auto`;
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", image.alt);
  const caption = figure.querySelector("figcaption");
  caption.setAttribute("aria-live", "polite");

  const sliders = controls.map(({ name, labels, start }) => {
    const row = document.createElement("label");
    row.style.cssText = "display:flex;gap:0.7em;align-items:center;margin:0.3em 0;max-width:30em";
    const input = Object.assign(document.createElement("input"), { type: "range" });
    Object.assign(input, { max: labels.length - 1, value: start, oninput: show });
    input.style.cssText = "flex:1;min-width:0";
    const [title, value] = [document.createElement("span"), document.createElement("output")];
    title.textContent = name;
    title.style.minWidth = value.style.minWidth = "5em";
    row.append(title, input, value);
    caption.before(row);
    return { input, value, labels };
  });

  function show() {
    let index = 0;
    for (const { input, value, labels } of sliders) {
      index = index * labels.length + input.valueAsNumber;
      value.textContent = labels[input.value];
      input.setAttribute("aria-valuetext", value.textContent);
    }
    const { runs, caption: words } = frames[index];
    let drawing = "";
    for (let i = 0; i < runs.length; i += 2) drawing += shapes.slice(runs[i], runs[i + 1]).join("");
    svg.querySelector("g").innerHTML = drawing;
    svg.querySelectorAll("text").forEach((label) => (label.style.pointerEvents = "none"));
    caption.textContent = words;
  }

  svg.onpointermove = svg.onpointerdown = ({ target }) => {
    const pick = target.dataset.pick;
    if (pick === undefined || pick === sliders[0].input.value) return;
    sliders[0].input.value = pick;
    show();
  };
  show();
});
