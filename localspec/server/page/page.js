// Whatever a model or a server says enters the page as a text node, and never as markup.

const POLL_MS = 500;
const LOST = "(An image was too large to keep.)";
const LIMITS = { max_tokens: "cut off by max-tokens", context: "cut off by the context" };

const $ = (id) => document.getElementById(id);
const stored = (name) => sessionStorage.getItem(`localspec-${name}`);

// Each turn has a question, its images, the pieces of its reply, and a line of figures.
const turns = JSON.parse(stored("turns") ?? "[]");
let key = stored("key") ?? "";
let running = null;

function store(name, value) {
  try {
    sessionStorage.setItem(`localspec-${name}`, value);
    return true;
  } catch {
    return false;
  }
}

// A reload must cost no words, so images give way if the tab's storage is too small for them.
function keep() {
  const withoutImages = (turn) =>
    turn.images.length ? { ...turn, images: [], question: `${LOST}\n${turn.question}` } : turn;
  const isKept =
    (store("turns", JSON.stringify(turns)) && store("unsent", $("question").value)) ||
    (store("turns", JSON.stringify(turns.map(withoutImages))) &&
      store("unsent", $("question").value));
  if (!isKept) {
    complain("This chat is too long for the browser to keep, so a reload would lose its end.");
  }
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

async function call(path, options = {}) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (!response.ok) {
    throw new Error((await response.json()).error.message);
  }
  return response;
}

async function* records(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const rate = (figures) => (figures.tokens_per_second ? figures.tokens_per_second.toFixed(1) : "–");

function describe({ figures, limit, shortened }) {
  return [
    LIMITS[limit],
    `${figures.tokens} tokens`,
    `${rate(figures)} tok/s`,
    figures.acceptance !== null && `${percent(figures.acceptance)} accepted`,
    figures.speedup && `${figures.speedup.toFixed(2)}× plain (est.)`,
    shortened && "the oldest turns no longer fit",
  ]
    .filter(Boolean)
    .join(" · ");
}

function tintOf(drafter) {
  const tint = ["lookup", "grammar"].includes(drafter) ? drafter : "model";
  if (![...$("legend").children].some((label) => label.textContent === drafter)) {
    $("legend").append(element("span", tint, drafter));
  }
  return tint;
}

function draw(turn) {
  const images = turn.images.map((src) => Object.assign(new Image(), { src, alt: "An image" }));
  const view = {
    reasoning: element("div", "reasoning"),
    answer: element("div", "answer"),
    figures: element("div", "figures", turn.figures),
  };
  const asked = element("div", "user", ...images, turn.question);
  view.turn = element("div", "turn", asked, element("div", "assistant", ...Object.values(view)));
  $("turns").append(view.turn);
  drawPieces(view, turn.pieces);
  return view;
}

function drawPieces(view, pieces) {
  const log = $("turns");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  for (const { text, drafter, reasoning } of pieces) {
    (reasoning ? view.reasoning : view.answer).append(
      drafter ? element("span", tintOf(drafter), text) : text,
    );
  }
  if (follows) {
    log.scrollTop = log.scrollHeight;
  }
}

function messagesOf(turn) {
  const images = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
  const said = turn.pieces.filter((piece) => !piece.reasoning).map((piece) => piece.text);
  const question = { role: "user", content: [...images, { type: "text", text: turn.question }] };
  return said.length ? [question, { role: "assistant", content: said.join("") }] : [question];
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: reject,
    });
    reader.readAsDataURL(file);
  });
}

async function answer(turn, view, signal) {
  const body = JSON.stringify({ model: $("model").value, messages: turns.flatMap(messagesOf) });
  for await (const record of records(await call("page/chat", { method: "POST", body, signal }))) {
    if (record.error) {
      throw new Error(record.error.message);
    }
    turn.pieces.push(...(record.pieces ?? []));
    turn.figures = record.figures ? describe(record) : turn.figures;
    view.figures.textContent = turn.figures;
    drawPieces(view, record.pieces ?? []);
  }
}

// If nothing came of a turn, its words go back to where they can be changed, before any that are
// there. One with images stays, since they could not go back after a reload.
function stop(turn) {
  turn.isOpen = false;
  turn.figures = turn.pieces.length ? `stopped · ${turn.figures}` : "stopped";
  if (turn.pieces.length || turn.images.length || turns.at(-1) !== turn) {
    return false;
  }
  turns.pop();
  $("question").value = [turn.question, $("question").value].filter(Boolean).join("\n\n");
  return true;
}

async function send() {
  running = new AbortController();
  const images = await Promise.all([...$("images").files].map(dataUrl)).catch(() => null);
  if (!images) {
    running = null;
    return complain("An image could not be read. Choose it again.");
  }
  const turn = {
    question: $("question").value,
    images,
    pieces: [],
    figures: "Reading the prompt…",
    isOpen: true,
  };
  const view = draw(turn);
  turns.push(turn);
  view.turn.scrollIntoView();
  const files = [...$("images").files];
  $("ask").reset();
  $("send").textContent = "Stop";
  complain("");
  keep();
  try {
    await answer(turn, view, running.signal);
    turn.isOpen = false;
  } catch (error) {
    complain(running.signal.aborted ? "" : error.message);
    if (!turn.pieces.length && turns.at(-1) === turn) {
      const chosen = new DataTransfer();
      for (const file of [...files, ...$("images").files]) {
        chosen.items.add(file);
      }
      $("images").files = chosen.files;
      turn.images = [];
    }
    if (stop(turn)) {
      view.turn.remove();
    }
    view.figures.textContent = turn.figures;
  }
  running = null;
  $("send").textContent = "Send";
  keep();
}

function requestRow(request) {
  const time = new Date(1000 * request.began).toLocaleTimeString();
  const state = request.status ?? (request.tokens ? "writing" : "waiting");
  const cells = [
    `${time} · ${state}\n${request.route} · ${request.model}`,
    request.tokens,
    rate(request),
    percent(request.acceptance),
  ];
  return element(
    "tr",
    request.status ? "" : "running",
    ...cells.map((cell) => element("td", "", cell)),
  );
}

async function showRequests() {
  // A refused poll would fill the server's log.
  if (!document.hidden && $("unlock").hidden) {
    try {
      const { requests } = await (await call("page/requests")).json();
      $("requests").replaceChildren(...requests.map(requestRow));
    } catch {
      $("requests").replaceChildren(
        element("tr", "", element("td", "", "The server does not answer.")),
      );
    }
  }
  setTimeout(showRequests, POLL_MS);
}

async function chooseModel() {
  const props = await (await call(`props?model=${encodeURIComponent($("model").value)}`)).json();
  $("images").hidden = !props.modalities.vision;
}

async function connect() {
  try {
    const { data } = await (await call("v1/models")).json();
    $("model").replaceChildren(...data.map((model) => new Option(model.id, model.id)));
    await chooseModel();
    complain("");
    $("question").focus();
  } catch (error) {
    const isLocked = !$("unlock").hidden;
    complain(isLocked ? key && "That is not this server's key." : error.message);
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) {
    running.abort();
  } else if ($("question").value.trim() || $("images").files.length) {
    send();
  }
});
$("question").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!running) {
      $("ask").requestSubmit();
    }
  }
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.replace(/[^!-~]/g, "");
  store("key", key);
  connect();
});
$("clear").addEventListener("click", () => {
  running?.abort();
  turns.length = 0;
  keep();
  $("turns").replaceChildren();
});
$("model").addEventListener("change", () =>
  chooseModel().catch((error) => complain(error.message)),
);
$("tint").addEventListener("change", () =>
  document.body.classList.toggle("tinted", $("tint").checked),
);

$("question").addEventListener("input", () => store("unsent", $("question").value));
addEventListener("pagehide", keep);
document.addEventListener("visibilitychange", keep); // A phone may drop a hidden tab unannounced.

document.body.classList.toggle("tinted", $("tint").checked);
$("question").value = stored("unsent") ?? "";
if (turns.at(-1)?.isOpen) {
  stop(turns.at(-1));
  keep();
}
turns.forEach(draw);
await connect();
showRequests();
