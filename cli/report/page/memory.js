// What one GPU of a stage holds along the step, stacked by kind.

const MEMORY_KINDS = [
  {key: "parameters", label: "parameters", color: "blue"},
  {key: "optimizer", label: "optimizer", color: "violet"},
  {key: "gradients", label: "gradients", color: "teal"},
  {key: "workspace", label: "workspace", color: "gray"},
  {key: "kept", label: "kept for backward", color: "amber"},
  {key: "temporary", label: "temporary", color: "rose"},
];

// A kind is one number, or one for each slice of the step.
const heldIn = (stage, {key}, slice) => stage[key][slice] ?? stage[key];
const totalIn = (stage, slice) => sum(MEMORY_KINDS.map((kind) => heldIn(stage, kind, slice)));

const memoryFacts = (stage, slice) => facts([
  ...MEMORY_KINDS.map((kind) => [labelled(kind), bytes(heldIn(stage, kind, slice))]).reverse(),
  ["in use", html("b", bytes(totalIn(stage, slice)))],
]);

function memoryAreas(stage, x, y) {
  const edge = linearScale(0, stage.kept.length, x.from, x.to);
  let below = stage.kept.map(() => 0);
  return MEMORY_KINDS.map((kind) => {
    const above = below.map((held, slice) => held + heldIn(stage, kind, slice));
    const out = above.map((held, i) => `V${y(held).toFixed(1)}H${edge(i + 1).toFixed(1)}`);
    const back = below.map((held, i) => `V${y(held).toFixed(1)}H${edge(i).toFixed(1)}`).reverse();
    const d = `M${x.from} ${y(below[0])}${out.join("")}${back.join("")}z`;
    below = above;
    return svg("path", {d, fill: paint(kind.color), opacity: 0.88});
  });
}

function showMemory(section) {
  const stages = winner.memory, arenas = stages.map(({arena}) => arena), height = 290;
  const fullest = arenas.indexOf(largest(arenas));
  const showsBudget = data.budget < 1.6 * arenas[fullest];
  const top = 1.09 * (showsBudget ? data.budget : arenas[fullest]);
  const detail = html("div.detail");
  let stage, x;

  function draw(width) {
    x = linearScale(0, best.step_seconds, 62, width - 18);
    const y = linearScale(0, top, height - 40, 6);
    const ticks = linearTicks(0, best.step_seconds, width / 80);
    return [
      leftAxis(x, y, linearTicks(0, top, 6, byteUnit(top)), bytes),
      bottomAxis(x, y.to, y.from, ticks, seconds, "predicted time"),
      memoryAreas(stage, x, y),
      across(x, y(stage.arena), "reserved"),
      showsBudget && budgetLine(x, y),
      // Below its line, since the budget's may be just above.
      label(x.from + 4, y(stage.arena) + 14, "start", `reserved ${bytes(stage.arena)}`, "halo"),
    ];
  }

  const picture = chart("Memory by kind in predicted time", height, draw, {
    pointermove(event, at) {
      const time = x.invert(at), slice = Math.floor((time / best.step_seconds) * stage.kept.length);
      showTip(event,
        slice in stage.kept &&
          [html("b", `At a predicted ${seconds(time)}`), memoryFacts(stage, slice)]);
    },
  });

  function choose(index) {
    stage = stages[index];
    const totals = stage.kept.map((_, slice) => totalIn(stage, slice));
    refill(detail, html("h3", "At its fullest"),
      memoryFacts(stage, totals.indexOf(largest(totals))), facts([
        ["reserved", bytes(stage.arena)],
        ["budget", bytes(data.budget)],
        stage.host > 0 && ["pinned on the host", bytes(stage.host)],
      ]));
    picture.redraw();
  }

  const option = ({number, arena}) => html("option", `stage ${number}: ${bytes(arena)}`);
  const change = () => choose(menu.selectedIndex);
  const menu = element("select", {"aria-label": "Stage", change}, stages.map(option));
  menu.selectedIndex = fullest;
  add(section,
    html("div.row.apart",
      html("span.faint",
        "What one GPU holds. The trainer reserves its memory once, and a step allocates nothing."),
      stages.length > 1 && menu),
    html("div.columns.lopsided", picture, detail),
    html("p.note",
      `The step is cut into ${stages[0].kept.length} slices, each shown at its fullest. ` +
        "Weights that are gathered or fetched for a moment count as temporary. " +
        "Buffers never move, so more may be reserved than is ever in use at once.",
      stagesLeftOut(stages.length)));
  choose(fullest);
}
