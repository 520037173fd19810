// Shows what /metrics says. Text from there only ever becomes a text node or an attribute's value.
"use strict";

const POLL_MS = 2000, KEPT_SECS = 300, RATE_SECS = 20, MOST_ROWS = 100;
const ROLES = { prefill: "Prefill", decode: "Decode", regular: "Plain" };
const EXPECTED = ["cordoned", "paused", "pod_paused", "suspended", "releasing", "switching", "restarted"];
const WAITS = { queue: "admission", hold: "a pause", turn: "prefill", memory: "memory", capacity: "decode", backoff: "a retry" };

const scrapes = []; // These are the scrapes of the last RATE_SECS, from which rates are taken.
let plots = new Map(); // Each title has its points, as [time, value].
const byId = id => document.getElementById(id);

// Reading

function parse(text) {
  const series = new Map(), unescape = value => value.replace(/\\(.)/g, (_, each) => each === "n" ? "\n" : each);
  for (const line of text.split("\n")) {
    const [, name, pairs = "", value] = /^(\w+)(?:\{(.*)\})? (\S+)$/s.exec(line) ?? [];
    if (!name) continue;
    const labels = [...pairs.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, label, text]) => [label, unescape(text)]);
    if (!series.has(name)) series.set(name, []);
    series.get(name).push({ ...Object.fromEntries(labels), value: Number(value) });
  }
  return series;
}

function rows(name, scrape = scrapes.at(-1)) {
  const model = byId("model").value;
  return (scrape.series.get(name) ?? []).filter(row => !model || row.model === undefined || row.model === model);
}

const sum = found => found.reduce((total, row) => total + row.value, 0);
const rise = (name, keeps = () => true) => sum(rows(name).filter(keeps)) - sum(rows(name, scrapes[0]).filter(keeps));
const rate = (name, keeps) => rise(name, keeps) / (scrapes.at(-1).time - scrapes[0].time);

function quantile(name, share) {
  const bounds = [...new Set(rows(name).map(row => row.le))], counts = bounds.map(le => rise(name, row => row.le === le));
  const wanted = share * counts.at(-1), at = counts.findIndex(count => count >= wanted);
  if (!wanted) return NaN;
  const low = Number(bounds[at - 1] ?? 0), below = counts[at - 1] ?? 0;
  return bounds[at] === "+Inf" ? low : low + (bounds[at] - low) * (wanted - below) / (counts[at] - below);
}

function workers() {
  const found = new Map(rows("fastlb_worker_since_seconds").map(row => [row.worker, { ...row }]));
  const names = { load: "smg_worker_requests_active", busy: "fastlb_worker_busy", kv: "fastlb_worker_kv_use", hits: "fastlb_worker_hit_rate" };
  for (const [field, name] of Object.entries(names)) {
    for (const row of rows(name)) if (found.has(row.worker)) found.get(row.worker)[field] = row.value;
  }
  return [...found.values()];
}

// Spelling

const known = spell => value => Number.isFinite(value) ? spell(value) : "–";
const count = known(value => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }));
const percent = known(value => `${(100 * value).toFixed(value > 0 && value < 0.1 ? 1 : 0)}%`);
const seconds = known(value => value < 1 ? `${Math.round(1000 * value)} ms` : `${count(value)} s`);
const tone = state => state === "serving" ? "good" : EXPECTED.includes(state) ? "wait" : "bad";

function age(secs) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => secs >= 2 * size) ?? [1, "s"];
  return `${Math.floor(Math.max(secs, 0) / size)} ${unit}`;
}

// Drawing

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function plot(title, value, top = 0) {
  const now = scrapes.at(-1).time, points = (plots.get(title) ?? []).filter(([time]) => time < now && now - time < KEPT_SECS);
  points.push([now, value]);
  plots.set(title, points);
  const span = Math.max(now - points[0][0], 30), most = Math.max(top, ...points.map(([, each]) => each || 0)) || 1;
  const [svg, path] = ["svg", "path"].map(tag => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const steps = points.map(([time, each], at) => !Number.isFinite(each) ? "" :
    `${Number.isFinite(points[at - 1]?.[1]) ? "L" : "M"}${1 - (now - time) / span} ${1 - each / most}h0`);
  path.setAttribute("d", steps.join(""));
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(path);
  return svg;
}

function tile(title, value, spell, { top, note = "", isBad } = {}) {
  const figure = element("p", "", element("span", isBad ? "figure bad" : "figure", spell(value)), element("span", "faint", ` ${note}`));
  return element("div", "card", element("p", "faint", title), figure, plot(title, value, top));
}

function drawTiles() {
  const failed = rise("smg_router_request_errors_total", row => row.error_type !== "validation_error");
  const waiting = rows("fastlb_waiting").filter(row => row.value), waits = new Set(waiting.map(row => WAITS[row.wait]));
  byId("tiles").replaceChildren(
    tile("Requests a second", rate("smg_router_requests_total"), count),
    tile("Output tokens a second", rate("fastlb_output_tokens_total"), count),
    tile("First token, p95", quantile("fastlb_time_to_first_token_seconds_bucket", 0.95), seconds),
    tile("Between tokens, p95", quantile("fastlb_time_between_tokens_seconds_bucket", 0.95), seconds),
    tile("Failed", Math.min(failed / rise("smg_router_requests_total"), 1), percent, { top: 0.05, isBad: failed > 0 }),
    tile("Cache hit rate", rise("fastlb_cached_tokens_total") / rise("fastlb_prompt_tokens_total"), percent, { top: 1 }),
    tile("In the router", sum(rows("fastlb_requests_active")), count),
    tile("Waiting", sum(waiting), count, { note: waits.size ? `for ${[...waits].join(", ")}` : "" }),
  );
}

function drawRoles(all) {
  const roles = Object.keys(ROLES).filter(role => all.some(each => each.worker_type === role));
  byId("roles").replaceChildren(...roles.map(role => {
    const members = all.filter(each => each.worker_type === role), serving = members.filter(each => each.state === "serving");
    const shares = serving.map(each => each.busy).filter(Number.isFinite), busy = shares.reduce((a, b) => a + b, 0) / shares.length;
    const backlog = Math.max(0, ...rows("fastlb_backlog_seconds").filter(row => row.role === role).map(row => row.value));
    const cells = members.map(each => {
      const cell = Object.assign(element("i", tone(each.state)), { title: `${each.worker}: ${each.state}, ${percent(each.busy)} busy` });
      cell.style.setProperty("--share", `${10 + 90 * (each.busy ?? 0)}%`);
      return cell;
    });
    const serves = element("span", serving.length < members.length ? "wait" : "faint", `${serving.length} of ${members.length} serve`);
    const figure = element("p", "", element("span", "figure", percent(busy)), element("span", "faint", ` busy, with a backlog of ${count(backlog)} s`));
    return element("div", "card", element("h2", "", ROLES[role], serves), figure, plot(role, busy, 1), element("div", "cells", ...cells));
  }));
}

function drawTable(id, head, isNumber, body) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell, at) => element(tag, isNumber(at) ? "number" : "", cell)));
  byId(id).replaceChildren(line("th", head), ...body.map(cells => line("td", cells)));
}

function drawWorkers(all) {
  const wanted = byId("filter").value.trim().toLowerCase(), hasModels = !byId("model").hidden;
  const words = each => [each.worker, ROLES[each.worker_type], each.state, each.weight_version, each.model].join(" ").toLowerCase();
  const place = each => Object.keys(ROLES).indexOf(each.worker_type) + 3 * ["bad", "wait", "good"].indexOf(tone(each.state));
  const shown = all.filter(each => words(each).includes(wanted)).sort((a, b) => place(a) - place(b));
  const head = ["Worker", "Role", "State", "For", "Load", "Busy", "KV use", "Hit rate", "Weights", ...hasModels ? ["Model"] : []];
  drawTable("workers", head, at => at >= 3 && at <= 7, shown.slice(0, MOST_ROWS).map(each => [
    each.worker, ROLES[each.worker_type], element("span", tone(each.state), each.state.replaceAll("_", " ")),
    age(sum(rows("fastlb_time_seconds")) - each.value), count(each.load), percent(each.busy), percent(each.kv), percent(each.hits),
    each.weight_version || "–", ...hasModels ? [each.model] : [],
  ]));
  byId("more").textContent = shown.length > MOST_ROWS ? `${shown.length - MOST_ROWS} more match. Those that are out come first.` : "";
}

function drawTenants() {
  const tenants = rows("fastlb_tenant_requests_active").sort((a, b) => b.value - a.value).slice(0, MOST_ROWS);
  const names = ["requests", "prompt_tokens", "output_tokens", "refusals"];
  byId("tenant-card").hidden = !tenants.length;
  drawTable("tenants", ["Tenant", "In the router", "Requests/s", "Prompt tokens/s", "Output tokens/s", "Refused/s"], at => at > 0,
    tenants.map(({ tenant, value }) => [tenant, count(value), ...names.map(name => count(rate(`fastlb_tenant_${name}_total`, row => row.tenant === tenant)))]));
}

function drawState(text, className) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${className}` });
}

function draw() {
  const select = byId("model"), models = (scrapes.at(-1).series.get("fastlb_model_ready") ?? []).map(row => row.model);
  if (select.options.length !== models.length + 1) {
    const chosen = select.value;
    select.replaceChildren(new Option("All models", ""), ...models.map(name => new Option(name, name, false, name === chosen)));
    select.hidden = !models.length;
  }
  const all = workers(), isReady = sum(rows(select.value ? "fastlb_model_ready" : "fastlb_ready")), replicas = sum(rows("fastlb_state_replicas"));
  drawState(...!isReady ? ["not ready", "bad"] : sum(rows("fastlb_requests_held")) ? ["holding requests", "wait"] : ["ready", "good"]);
  const isStoreAway = rows("fastlb_state_store_up")[0]?.value === 0;
  byId("summary").textContent = [
    !models.length && all.length && rows("smg_worker_pool_size")[0].model, `${all.length} worker${all.length === 1 ? "" : "s"}`,
    replicas > 1 && `one of ${replicas} replicas`, isStoreAway && "the store is away",
  ].filter(Boolean).join(" · ");
  drawTiles();
  drawRoles(all);
  drawWorkers(all);
  drawTenants();
}

async function poll() {
  try {
    const reply = await fetch("metrics", { signal: AbortSignal.timeout(5 * POLL_MS) });
    if (!reply.ok) throw new Error(`status ${reply.status}`);
    const series = parse(await reply.text()), valueOf = name => series.get(name)?.[0].value;
    const scrape = { series, time: valueOf("fastlb_time_seconds"), started: valueOf("process_start_time_seconds") };
    if (scrapes.at(-1)?.started !== scrape.started) scrapes.length = 0; // A new router counts from 0.
    scrapes.push(scrape);
    while (scrapes.length > 2 && scrape.time - scrapes[0].time > RATE_SECS) scrapes.shift();
    document.body.className = "";
    draw();
  } catch (error) {
    document.body.className = "stale";
    drawState(`no answer: ${error.message}`, "bad");
  }
  setTimeout(poll, POLL_MS);
}

byId("filter").addEventListener("input", () => scrapes.length && drawWorkers(workers()));
byId("model").addEventListener("change", () => { plots = new Map(); draw(); });
poll();
