// Each stage's actions along the predicted step.

const ACTION_KINDS = [
  {label: "forward", color: "blue", phases: ["forward"]},
  {label: "backward", color: "teal", phases: ["backward"]},
  {label: "weight gradients", color: "violet", phases: ["weights"]},
  {label: "optimizer", color: "amber", phases: ["epilogue"]},
  {label: "several actions", color: "sky", phases: ["several"]},
  {label: "preparation", color: "gray", phases: []},
];

function readAction([phase, chunk, microbatch, ahead, start, end, busy]) {
  const kind = ACTION_KINDS.find(({phases}) => phases.includes(phase)) ?? ACTION_KINDS.at(-1);
  return {kind, phase, chunk, microbatch, ahead, start, end, busy};
}

const inBody = ({phase, microbatch}) => microbatch >= 0 && phase !== "several";
const busyShare = ({start, end, busy}) => (end > start ? Math.min(busy / (end - start), 1) : 1);

function describeAction(action, stage) {
  return [
    html("b", labelled(action.kind)),
    facts([
      [
        "stage", stage + (inBody(action) && best.layout.chunks > 1 ? `, chunk ${action.chunk}` : "")
      ],
      inBody(action) &&
        ["microbatch", action.microbatch + (action.ahead ? " of the next step" : "")],
      ["predicted start", seconds(action.start, 4)],
      ["predicted length", seconds(action.end - action.start)],
      ["computing for", percent(busyShare(action))],
    ]),
  ];
}

// One path for each kind and shade, since there may be tens of thousands of actions. A block is
// filled as high as the share of its time in which it computes.
function actionShapes(stages, x, pitch, height) {
  const paths = new Map(ACTION_KINDS.map((kind) => [kind, {even: "", odd: "", waiting: ""}]));
  const numbers = [];
  stages.forEach((actions, stage) => {
    for (const action of actions) {
      const left = Math.max(x(action.start), x.from), room = Math.min(x(action.end), x.to) - left;
      if (room <= 0) continue;
      const width = room > 5 ? room - 1 : room, top = stage * pitch;
      const waiting = Math.round(height * (1 - busyShare(action))), filled = height - waiting;
      const box = (y, tall) =>
        `M${left.toFixed(2)} ${y}h${width.toFixed(2)}v${tall}H${left.toFixed(2)}z`;
      const shades = paths.get(action.kind);
      shades[action.chunk % 2 ? "odd" : "even"] += box(top + waiting, filled);
      if (waiting) shades.waiting += box(top, waiting);
      const number = inBody(action) ? String(action.microbatch) : "";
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
  const stages = winner.timeline.stages.map(({blocks}) => blocks.map(readAction));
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
      actionShapes(stages, x, pitch, laneHeight),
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

  const picture = chart("Each stage's actions in predicted time", bottom + 38, draw, {
    pointerdown(event, at) {
      dragStart = at;
      event.currentTarget.setPointerCapture(event.pointerId);
    },
    pointermove(event, at, y) {
      if (dragStart !== null)
        furnish(brush, {x: Math.min(at, dragStart), width: Math.abs(at - dragStart)}, []);
      const stage = Math.floor(y / pitch), time = x.invert(at);
      const action =
        at >= x.from && stages[stage]?.find(({start, end}) => start <= time && time <= end);
      showTip(event, dragStart === null && action && describeAction(action, numbers[stage]));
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
  const kinds = ACTION_KINDS.filter(
    (kind) => stages.some((actions) => actions.some((action) => action.kind === kind)));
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
      together > 1 &&
        ` There are too many actions to list, so each block stands for ${together}.`));
}
