// The model's text beside the IR after any pass: all of it, or what comes from one line.

const MAX_VALUES_AT_ONCE = 300;

const sourceLines = (file) =>
  winner.files[file].text?.replace(/^\uFEFF|\r?\n$/g, "").split(/\r?\n/) ?? [];
const fileName = (file) => winner.files[file].path.split("/").at(-1);
const placeName = (file, line) => (file > 0 ? `${fileName(file)}:${line}` : `line ${line}`);

function lineLink(file, line, content) {
  return button("button.link", () => {
    const section = document.getElementById("passes");
    section.dispatchEvent(new CustomEvent("follow", {detail: {file, line}}));
    section.scrollIntoView();
  }, content);
}

function passValues(number) {
  const {passes, texts, regions} = winner.ir;
  const read = ([text, note, file, line, region, stage, kernel, count]) => ({
    text: texts[text],
    note: texts[note],
    file,
    line,
    region: regions[region],
    stage,
    kernel,
    count
  });
  // The initial values go last, since a reader comes for the step.
  const isInit = ({region}) => region === "init";
  return (passes[number]?.rows ?? []).map(read).sort((a, b) => isInit(a) - isInit(b));
}

// Values of one name are numbered afresh after each pass, which is no change.
const essence = ({text,
  kernel,
  stage,
  region}) => [text.replace(/~\d+| for %\S+$/g, ""), kernel > 0, stage >= 0, region].join();

function valueRow(value, isChanged, follow) {
  const quoted = String.raw`(?:"(?:[^"\\]|\\.)*"|[^"])`;
  const [, name, operation, rest, type] =
    value.text.match(`^(${quoted}*? = )(\\w+)(${quoted}*? : )(.*)$`);
  const aside = (text) => text && html("span.aside", text);
  return html(isChanged ? "div.value.changed" : "div.value", name,
    html("span.operation", operation), rest, html("span.type", type),
    aside(value.count > 1 && `×${whole(value.count)}`),
    aside(value.kernel > 0 && `kernel\u00a0${value.kernel}`), aside(value.note),
    follow && value.file >= 0 &&
      button("button.link.aside", () => follow(value), placeName(value.file, value.line)));
}

function sourceRows(file, values, follow) {
  const lines = sourceLines(file);
  const used = new Set(values.filter((value) => value.file === file).map(({line}) => line));
  const costs = new Map(winner.lines.filter((each) => each.file === file)
                          .map((each) => [each.line, totalSeconds(each.seconds)]));
  const maxCost = largest(winner.lines.map((each) => totalSeconds(each.seconds)));
  const numbers = lines.length ? lines.map((_, i) => i + 1) : [...used].sort((a, b) => a - b);
  return numbers.map((line) => {
    const heat = Math.round((60 * (costs.get(line) ?? 0)) / maxCost);
    const style = `background: color-mix(in srgb, ${paint("amber")} ${heat}%, transparent)`;
    const row = button("button.source-line", () => follow({file, line}),
      element("span", {style}, `${line} `), lines[line - 1]);
    if (costs.has(line)) row.title = `a predicted ${seconds(costs.get(line))} of each step`;
    return Object.assign(row, {line, disabled: !used.has(line)});
  });
}

function showPasses(section) {
  const {passes} = winner.ir;
  const everyValue = passes.flatMap((_, number) => passValues(number));
  const source = html("div.pane.code.source"), listing = html("div.pane.code.listing");
  const title = html("div.pane-title"), summary = html("p.summary");
  let pass = 0, followed = null, shownFile = null;

  function showFile(file) {
    const isNew = file !== shownFile;
    if (isNew) {
      refill(source,
        !winner.files[file].text && html("p.faint", "This file is a pipe, or too long to include."),
        sourceRows(file, everyValue, follow));
    }
    fileMenu.selectedIndex = shownFile = file;
    for (const row of source.querySelectorAll(".source-line")) {
      const isFollowed = file === followed?.file && row.line === followed.line;
      row.setAttribute("aria-pressed", isFollowed);
      const offset = row.offsetTop - source.scrollTop;
      if (isFollowed && (isNew || offset < 0 || offset > source.clientHeight - row.offsetHeight))
        source.scrollTop = row.offsetTop - source.clientHeight / 2;
    }
  }

  function listValues(values, isChanged, start) {
    const end = start + MAX_VALUES_AT_ONCE;
    const heading = (value) =>
      value && value.region + (value.stage >= 0 ? `, stage ${value.stage}` : "");
    const row = (value, i) => [heading(value) !== heading(values[start + i - 1]) &&
        html("div.heading", heading(value)),
      valueRow(value, isChanged(value), !followed && follow),
    ];
    const more = html("p", button("button.more", () => {
      more.remove();
      listValues(values, isChanged, end);
    }, `Show more of the other ${whole(values.length - end)}`));
    add(listing, values.slice(start, end).map(row), values.length > end && more);
  }

  function update() {
    const isShown = ({file, line}) =>
      !followed || (file === followed.file && line === followed.line);
    const values = passValues(pass).filter(isShown);
    const before = new Set(passValues(pass - 1).map(essence));
    const isChanged = (value) => pass > 0 && (value.note !== "" || !before.has(essence(value)));
    const {name, summary: purpose, values: count, left_out} = passes[pass];
    pressOnly(steps, pass);
    previous.disabled = pass === 0;
    next.disabled = pass === passes.length - 1;
    refill(summary, html("b", name), ` ${purpose}. `,
      html("span.faint", `The step then has ${counted(count, "value")}`,
        left_out > 0 && `, of which ${whole(left_out)} are left out here`, "."));
    refill(title,
      html("span",
        html(
          "bdi", followed ? `From ${placeName(followed.file, followed.line)}` : "From every line"),
        html("span.faint", `: ${counted(values.length, "row")}`,
          pass > 0 && `, ${whole(values.filter(isChanged).length)} new or changed`)),
      followed && button("button.every-line", () => follow(null), "Every line"));
    refill(
      listing, !values.length && html("p.faint", "No value comes from this line after this pass."));
    listValues(values, isChanged, 0);
    listing.scrollTop = 0;
    showFile(followed?.file ?? shownFile ?? 0);
  }

  function follow(place) {
    followed = place;
    update();
  }

  function goTo(number) {
    pass = clamp(number, 0, passes.length - 1);
    update();
  }

  const steps = passes.map(({name}, number) => button("button", () => goTo(number), name));
  const previous = button("button.previous", () => goTo(pass - 1), "Previous");
  const next = button("button.next", () => goTo(pass + 1), "Next pass");
  const fileMenu =
    element("select", {"aria-label": "File", change: () => showFile(fileMenu.selectedIndex)},
      winner.files.map(({path}) => html("option", path)));
  section.addEventListener("follow", ({detail}) => follow(detail));
  section.addEventListener("keydown", ({key, target}) => {
    const move = {ArrowLeft: -1, ArrowRight: 1}[key];
    if (move && target !== fileMenu) goTo(pass + move);
  });
  add(section,
    html("p",
      "Click a line of the model to follow it, and step through the passes with the buttons or the arrow keys."),
    html("div.row.steps", steps), html("div.row.apart", summary, html("div.row", previous, next)),
    html("div.explorer",
      html("div",
        html("div.pane-title",
          winner.files.length > 1 ? fileMenu : html("code", winner.files[0].path)),
        source),
      html("div", title, listing)),
    html("p.note",
      "Repeated layers are folded: ×30 stands for 30 values that differ only in the numbers in " +
        "their names, on any stage. A green edge marks what the pass changed, and amber the lines with the most " +
        "predicted time. ",
      html("code", "mlc compile --dump-ir"), " writes everything."));
  const costliest = winner.lines.filter(({file}) => file >= 0)
                      .sort((a, b) => totalSeconds(b.seconds) - totalSeconds(a.seconds))[0];
  follow(costliest ?? null);
}
