// Improves the order and the snippets of Sphinx's search. Its own scripts come later in the page.
document.addEventListener("readystatechange", () => {
  if (typeof Search === "undefined") return;
  const NOT_QUOTED = ".mb-fold, .mb-exercise, .mb-run, .mb-uses, .mb-column, .headerlink, script, style";
  const plain = (text) => text.replace(/<.*?>/g, "").replace(/\s+/g, " ").trim().toLowerCase();
  const [parse, perform] = [Search._parseQuery, Search._performSearch];

  // The chapters write `mb` for the package.
  Search._parseQuery = (query) => {
    const [whole, , excluded, , objects] = parse(query.replace(/\bmb\.(?=\w)/gi, "matmul_book."));
    const [, terms, , highlighted] = parse(query.replace(/\bmb\.(?=\w)/gi, ""));
    return [whole, terms, excluded, highlighted, objects];
  };

  // First comes a heading or a name that is the query, and then the headings that hold it.
  // A result is [page, title, anchor, description, score, file], and the best goes last.
  Search._performSearch = (query, ...terms) => {
    const { alltitles, docnames, filenames, titles } = Search._index;
    const phrase = plain(query).replace(/\(\)$/, "");
    const results = perform(query, ...terms);
    for (const result of results) {
      if (result[3] && `.${plain(result[1])}`.endsWith(`.${phrase}`)) result[4] += 300;
    }
    const headings = Object.entries(alltitles).flatMap(([heading, places]) => {
      if (!phrase || !` ${plain(heading)}`.includes(` ${phrase}`)) return [];
      const score = 100 + (100 * phrase.length) / heading.length;
      return places.map(([page, id]) => {
        const title = id ? `${titles[page]} > ${heading}` : titles[page];
        return [docnames[page], title, id ? `#${id}` : "", null, score + !id, filenames[page]];
      });
    });
    const isNew = (x) => !headings.some((y) => x[0] === y[0] && x[2] === y[2]);
    return [...results.filter(isNew), ...headings].sort((x, y) => x[4] - y[4]);
  };

  // The first paragraph that has most of the words. Code is quoted only if no prose has any.
  Search.makeSearchSummary = (html, stems, anchor) => {
    const article = new DOMParser().parseFromString(html, "text/html").querySelector("article");
    article.querySelectorAll(NOT_QUOTED).forEach((x) => x.remove());
    const part = (anchor && article.querySelector(`[id="${anchor.slice(1)}"]`)) || article;
    for (const term of part.querySelectorAll("dt")) {
      term.nextElementSibling?.querySelector("p")?.prepend(`${term.textContent}: `);
    }
    const texts = (selector) => [...part.querySelectorAll(selector)].map((x) => x.textContent);
    const lines = texts("pre").flatMap((x) => x.split("\n"));
    const code = lines.filter((x) => !/^\s*(import|from) /.test(x));
    const stemmer = new Stemmer();
    const found = (text) => {
      const words = [...text.toLowerCase().matchAll(/\w+/g)];
      const first = (stem) => words.find(([word]) => stemmer.stemWord(word).includes(stem));
      const places = [...stems].map(first).filter(Boolean).map((x) => x.index);
      return { text, places };
    };
    const best = (all) => all.map(found).sort((x, y) => y.places.length - x.places.length)[0];
    const [inProse, inCode] = [best(texts("p, summary, figcaption")), best(code)];
    const useCode = !anchor && !inProse?.places.length && inCode?.places.length;
    const { text = "", places = [] } = (useCode ? inCode : inProse) ?? {};
    const start = text.length > 240 ? text.lastIndexOf(" ", (places[0] ?? 0) - 80) + 1 : 0;
    const cut = `${start ? "…" : ""}${text.substr(start, 240)}${text.length > start + 240 ? "…" : ""}`;
    return Object.assign(document.createElement("p"), { className: "context", textContent: cut });
  };
}, { once: true });
