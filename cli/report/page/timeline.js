// Each stage's actions along the predicted step.

const TURN_KINDS = [
  {label: "forward", color: "blue", parts: ["forward"]},
  {label: "backward", color: "teal", parts: ["backward"]},
  {label: "weight gradients", color: "violet", parts: ["weights"]},
  {label: "optimizer", color: "amber", parts: ["epilogue"]},
  {label: "several turns", color: "sky", parts: ["several"]},
  {label: "preparation", color: "gray", parts: []},
];

function readTurn([part, chunk, microbatch, ahead, start, end, busy]) {
  const kind = TURN_KINDS.find(({parts}) => parts.includes(part)) ?? TURN_KINDS.at(-1);
  return {kind, part, chunk, microbatch, ahead, start, end, busy};
}

const inBody = ({part, microbatch}) => microbatch >= 0 && part !== "several";
const busyShare = ({start, end, busy}) => (end > start ? Math.min(busy / (end - start), 1) : 1);

function describeTurn(turn, stage) {
  return [
    html("b", labelled(turn.kind)),
    facts([
      ["stage", stage + (inBody(turn) && best.layout.chunks > 1 ? `, chunk ${turn.chunk}` : "")],
      inBody(turn) && ["microbatch", turn.microbatch + (turn.ahead ? " of the next step" : "")],
      ["predicted start", seconds(turn.start, 4)],
      ["predicted length", seconds(turn.end - turn.start)],
      ["computing for", percent(busyShare(turn))],
    ]),
  ];
}

// One path for each kind and shade, since there may be tens of thousands of actions. A block is
// filled as high as the share of its time in which it computes.
function turnShapes(stages, x, pitch, height) {
  const paths = new Map(TURN_KINDS.map((kind) => [kind, {even: "", odd: "", waiting: ""}]));
  const numbers = [];
  stages.forEach((turns, stage) => {
    for (const turn of turns) {
      const left = Math.max(x(turn.start), x.from), room = Math.min(x(turn.end), x.to) - left;
      if (room <= 0) continue;
      const width = room > 5 ? room - 1 : room, top = stage * pitch;
      const waiting = Math.round(height * (1 - busyShare(turn))), filled = height - waiting;
      const box = (y, tall) =>
        `M${left.toFixed(2)} ${y}h${width.toFixed(2)}v${tall}H${left.toFixed(2)}z`;
      const shades = paths.get(turn.kind);
      shades[turn.chunk % 2 ? "odd" : "even"] += box(top + waiting, filled);
      if (waiting) shades.waiting += box(top, waiting);
      const number = inBody(turn) ? String(turn.microbatch) : "";
      if (number && filled >= 11 && width > 6 * number.length + 2)
        numbers.push(label(left + width / 2, top + height - Math.min(filled / 2 - 3.5, 7), "middle",
          number, "inside"));
    }
  });
  const shade = (kind) => ([name, d]) => svg("path", {d, fill: paint(kind.color), class: name});
  return [[...paths].map(([kind, shades]) => Object.entries(shades).map(shade(kind))), numbers];
}

const stagesLeftOut = (shown) => shown < best.layout.pp &&
  ` Left out: ${whole(best.layout.pp - shown)} of the ${whole(best.layout.pp)} stages.`;

function showTimeline(section) {
  const stages = winner.timeline.stages.map(({blocks}) => blocks.map(readTurn));
  const numbers = winner.timeline.stages.map(({number}) => number);
  const step = best.step_seconds, pitch = clamp(Math.floor(360 / stages.length), 14, 34);
  const laneHeight = pitch - (pitch > 20 ? 3 : 2), bottom = pitch * stages.length;
  const brush = svg("rect", {y: 0, height: bottom, width: 0, class: "brush"});
  let from = 0, until = step, x, dragStart = null;

  function draw(width) {
    x = linearScale(from, until, 62, width - 18);
    const lane = (_, stage) =>
      [svg("rect",
         {x: x.from, y: stage * pitch, width: x.to - x.from, height: laneHeight, class: "lane"}),
        label(x.from - 7, stage * pitch + laneHeight / 2 + 4, "end", `stage ${numbers[stage]}`),
    ];
    const ticks = linearTicks(from, until, width / 80);
    return [
      bottomAxis(x, 0, bottom, ticks, (tick) => seconds(tick, 7), "predicted time"),
      stages.map(lane),
      turnShapes(stages, x, pitch, laneHeight),
      brush,
    ];
  }

  function zoom(middle, length) {
    length = clamp(length, step / 1e5, step);
    from = clamp(middle - length / 2, 0, step - length);
    until = from + length;
    picture.redraw();
  }

  function endDrag() {
    dragStart = null;
    brush.setAttribute("width", 0);
  }

  const picture = chart("Each stage's turns in predicted time", bottom + 38, draw, {
    pointerdown(event, at) {
      dragStart = at;
      event.currentTarget.setPointerCapture(event.pointerId);
    },
    pointermove(event, at, y) {
      if (dragStart !== null)
        furnish(brush, {x: Math.min(at, dragStart), width: Math.abs(at - dragStart)}, []);
      const stage = Math.floor(y / pitch), time = x.invert(at);
      const turn =
        at >= x.from && stages[stage]?.find(({start, end}) => start <= time && time <= end);
      showTip(event, dragStart === null && turn && describeTurn(turn, numbers[stage]));
    },
    pointerup(_, at) {
      if (dragStart !== null && Math.abs(at - dragStart) > 5)
        zoom(x.invert((at + dragStart) / 2), Math.abs(x.invert(at) - x.invert(dragStart)));
      endDrag();
    },
    pointercancel: endDrag,
  });
  const control = (name, shift, factor) => button(
    "button", () => zoom(from + (until - from) * (0.5 + shift), (until - from) * factor), name);
  const controls = [
    control("Earlier", -0.5, 1), control("Later", 0.5, 1), control("Zoom in", 0, 0.5),
    control("Whole step", 0, Infinity)
  ];
  const kinds =
    TURN_KINDS.filter((kind) => stages.some((turns) => turns.some((turn) => turn.kind === kind)));
  const {together} = winner.timeline, {pp, chunks} = best.layout;
  add(section,
    html("p",
      pp > 1 ? `One GPU of each stage. The average stage is predicted to idle for ${
                 percent(best.bubble)} of the step. ` :
               "The plan has one stage, so every GPU does the same. ",
      "Drag to zoom."),
    html("div.row.apart", legend(kinds), html("div.row", controls)), picture,
    html("p.note", "Numbers are microbatches",
      best.layout.overlap === "pairs" && ", counted in pairs",
      chunks > 1 && ", and odd chunks are fainter",
      ". A block is filled as high as the share of it that computes, and waits for the rest.",
      stagesLeftOut(stages.length),
      together > 1 && ` There are too many turns to list, so each block stands for ${together}.`));
}
