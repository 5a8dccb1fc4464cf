// The persistent interpreter. A request is a line of JSON; answers are as the Python kernel's.
// Cells run in V8's REPL mode, which gives them top-level await and redeclaration.

import fs from "node:fs";
import { Session } from "node:inspector";
import { SourceMap, createRequire, stripTypeScriptTypes } from "node:module";
import { fileURLToPath, pathToFileURL } from "node:url";
import { promisify, types } from "node:util";
import v8 from "node:v8";
import vm from "node:vm";

const REQUESTS = 10; // as in `wire`
const DISPLAY = Symbol.for("Jupyter.display");
const BINARY = ["image/png", "image/jpeg", "image/gif", "application/pdf"];
const IN_A_CELL = /\n\s+at .*cell-\d+:/;
const MOST_REDECLARED = 64;
const { send, tell, told } = globalThis[Symbol.for("ringfence.channel")];
// A cell may declare these names for itself.
const { Buffer, Deno, Error, JSON, Object, Promise, String, URL } = globalThis;
const { Math, RegExp, Set, SyntaxError, clearTimeout, console, process, setTimeout } = globalThis;
const AsyncFunction = (async () => {}).constructor;

const session = new Session();
session.connect();
const post = promisify(session.post.bind(session));
const sourceMaps = new Map();
let current = { displays: [], room: 0, most: 0, timers: new Set(), interrupt() {} };
let handed;

const kernel = (globalThis.__ringfence = {
  hand: (value) => void (handed = value),
  named: (value, name) => Object.defineProperty(value, "name", { value: name }),
  async load(specifier, options, names = []) {
    const here = pathToFileURL(`${Deno.cwd()}/`);
    const url = /^\.{0,2}\//.test(specifier) ? new URL(specifier, here).href : specifier;
    const loaded = await import(url, options).catch((error) => {
      if (/^Requires \w+ access/.test(error?.message)) tell(error.message);
      const isUnknown = error?.message?.startsWith(`Import "${specifier}" not a dependency`);
      if (!isUnknown || !fs.existsSync(`node_modules/${specifier.split("/")[0]}`)) throw error;
      // It was installed after Deno started.
      const found = createRequire(here)(specifier);
      return types.isModuleNamespaceObject(found) ? found : { ...found, default: found };
    });
    const missing = names.find((name) => !(name in loaded));
    if (missing) throw new SyntaxError(`"${specifier}" has no export named "${missing}"`);
    return loaded;
  },
});
const { objectId: kernelId } = (await post("Runtime.evaluate", { expression: "__ringfence" })).result;

// From a cell's text to a script

const quietly = (action) => {
  const { emitWarning } = process; // The stripper warns that it is experimental.
  process.emitWarning = () => {};
  try {
    return action();
  } finally {
    process.emitWarning = emitWarning;
  }
};

function parses(code, typed) {
  try {
    if (typed) quietly(() => stripTypeScriptTypes(code, { mode: "transform" }));
    else new AsyncFunction(code);
    return true;
  } catch {
    return false;
  }
}

/** Replace the matches that start a top-level statement, and none in a string or a comment. */
function rewrite(code, pattern, typed, replacement) {
  let done = "";
  let from = 0;
  for (const found of code.matchAll(pattern)) {
    const before = done + code.slice(from, found.index);
    if (!parses(before, typed) || parses(`${before} )`, typed)) continue;
    const lines = "\n".repeat(found[0].split("\n").length - 1);
    done = before + replacement(found) + lines;
    from = found.index + found[0].length;
  }
  return done + code.slice(from);
}

const IMPORT = /(?<![\w$.])import\b\s*(?:([\w$*{](?:[^"'`;()/]|\/\/.*\n|\/\*(?:[^*]|\*(?!\/))*\*\/)*?)\s*\bfrom\s*)?("[^"\n]*"|'[^'\n]*')(?:\s*with\s*(\{[^}]*\}))?/g;
const EXPORT = /(?<![\w$.])export\s+(?:default\b|(?:type\s*)?\{[^}]*\}(?!\s*from\b)|(?=[a-z]))/g;

function asDeclaration([, written = "", specifier, attributes], typed) {
  const clause = written.replace(/\/\*.*?\*\/|\/\/[^\n]*/gs, "").replace(/\s+/g, " ");
  if (/^type [\w$*{]|^type\{/.test(clause)) return ";";
  const listed = (/\{(.*)\}/.exec(clause)?.[1] ?? "").split(",").map((each) => each.trim());
  const pairs = listed
    .filter((each) => each && !/^type (?!as )/.test(each))
    .map((each) => each.split(" as "));
  const [first] = /^[\w$]+/.exec(clause) ?? [];
  if (first) pairs.push(["default", first]);
  const mayBeType = (name) => typed && /^[A-Z]/.test(name); // A type is no export at run time.
  const names = JSON.stringify(pairs.map(([name]) => name).filter((name) => !mayBeType(name)));
  const options = attributes ? `{ with: ${attributes.replace(/\s+/g, " ")} }` : "{}";
  const loaded = `await __ringfence.load(${specifier}, ${options}, ${names})`;
  const whole = /\* ?as ([\w$]+)/.exec(clause)?.[1];
  const parts = `{ ${pairs.map(([name, local = name]) => `${name}: ${local}`).join(", ")} }`;
  return whole ? `const ${whole} = ${loaded}, ${parts} = ${whole};` : `const ${parts} = ${loaded};`;
}

function toScript(code, typed, name) {
  if (/^\s*\{.*\}\s*$/s.test(code) && parses(`(${code})`, typed)) code = `(${code})`;
  code = rewrite(code, new RegExp(`${IMPORT.source}|${EXPORT.source}`, "g"), typed, (found) =>
    found[2] ? asDeclaration(found, typed) : "",
  );
  // By itself, import() in a cell would look in the wrong folder.
  code = code.replace(/(?<![\w$.])import(?=\s*\(\s*[^\s)])/g, (word, at) => {
    const isCode = !parses(`${code.slice(0, at)})${code.slice(at)}`, typed);
    const changed = `${code.slice(0, at)}__ringfence.load${code.slice(at + word.length)}`;
    return isCode && parses(changed, typed) ? "__ringfence.load" : word;
  });
  try {
    return typed ? withoutTypes(code, name) : code;
  } catch (error) {
    const [, problem, place] = /^(?:SyntaxError: )?(.*)[^]*:(\d+:\d+)\s*$/.exec(error.message) ?? [];
    if (!place) throw error;
    const stack = `SyntaxError: ${problem}\n    at ${name}:${place}`;
    throw Object.assign(new SyntaxError(problem), { stack });
  }
}

function withoutTypes(code, name) {
  try {
    return quietly(() => stripTypeScriptTypes(code)); // This keeps every position.
  } catch {
    // Enums and the like become code of their own.
    const made = quietly(() => stripTypeScriptTypes(code, { mode: "transform", sourceMap: true }));
    const [script, map] = made.split(/\/\/# sourceMappingURL=data:[^,\n]*,(?=\S*\s*$)/);
    if (map) sourceMaps.set(name, new SourceMap(JSON.parse(Buffer.from(map, "base64").toString())));
    return script;
  }
}

// Running the script

class Interrupted extends Error {
  name = "Interrupted";
  stack = "Interrupted: the cell was interrupted";
  message = "the cell was interrupted";
}

async function fetchValue({ objectId, value, unserializableValue }) {
  await post("Runtime.callFunctionOn", {
    objectId: kernelId,
    functionDeclaration: "function (value) { this.hand(value) }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  const box = { value: handed };
  handed = undefined;
  return box;
}

// Deno crashes if the promise of a cell that waits for ever is collected. It is among the first
// that the cell makes, so those are held until the cell settles.
const FIRST_PROMISES = 4;
const unsettled = new Set();
const setPromiseHooks = Deno[Deno.internal].core.ops.op_set_promise_hooks;

/** Call `made` with each new promise, until the function that this returns is called. */
function watchPromises(made) {
  // Deno 2.9.0 has only the internal call, and 2.9.9 only Node's.
  if (!setPromiseHooks) return v8.promiseHooks.onInit(made);
  setPromiseHooks(made, undefined, undefined, undefined);
  return () => setPromiseHooks(undefined, undefined, undefined, undefined);
}

function start(script, name, seconds) {
  const expression = `${script}\n//# sourceURL=${name}`;
  const running = Promise.withResolvers();
  const promises = [];
  const settle = (error, outcome) => {
    unsettled.delete(promises);
    error ? running.reject(error) : running.resolve(outcome);
  };
  const options = { expression, replMode: true, objectGroup: "cell" };
  kernel.start = () => session.post("Runtime.evaluate", options, settle);
  // A signal is heard only between tasks, so it takes V8's own watchdog to end a busy loop.
  const timeout = seconds ? Math.min(Math.ceil(seconds * 1000) + 150, 2 ** 31 - 1) : undefined;
  unsettled.add(promises);
  const unwatch = watchPromises((promise) => promises.push(promise) < FIRST_PROMISES || unwatch());
  try {
    vm.runInThisContext("__ringfence.start()", { timeout });
  } catch {
    running.promise.catch(() => {});
    return new Promise((_, reject) => setTimeout(reject, 20, new Interrupted()));
  } finally {
    unwatch();
  }
  return running.promise;
}

/** REPL mode redeclares a name only with the keyword that it had, so each is tried. */
function* respellings(script, name) {
  const word = `${name.replaceAll("$", "\\$")}(?![\\w$])`;
  const start = `(?:let|const|var|(class)|((?:async\\s+)?function))`;
  const pattern = new RegExp(`\\b${start}([\\s*]+)${word}`, "g");
  for (const keyword of ["let  ", "const", "var  "]) {
    let hoisted = "";
    const changed = rewrite(script, pattern, false, ([, isClass, kind, gap]) => {
      if (!kind) return `${keyword} ${name}${isClass ? ` = class ${name}` : ""}`;
      hoisted = `${keyword} ${name} = __ringfence.named(__ringfence_${name}, "${name}");`;
      return `${kind}${gap.replaceAll("\n", " ")}__ringfence_${name}`;
    });
    yield hoisted + changed;
  }
}

function redeclared({ exceptionDetails: details }) {
  const found = /^SyntaxError: Identifier '(.+)' has already been declared$/m;
  // Only an error from before the cell began has no frames, or one at its very start.
  const text = details?.exception?.description ?? "";
  return IN_A_CELL.test(text.replace(/^(.*)\n\s+at cell-\d+:1:1$/m, "$1")) ? undefined : found.exec(text)?.[1];
}

async function evaluate({ code, typed, number, seconds }) {
  const name = `cell-${number}`;
  let script = toScript(code, typed, name);
  let outcome = await start(script, name, seconds);
  for (let tries = 0, taken; tries < MOST_REDECLARED && (taken = redeclared(outcome)); tries++) {
    for (const other of respellings(script, taken)) {
      outcome = await start((script = other), name, seconds);
      if (redeclared(outcome) !== taken) break;
    }
    if (redeclared(outcome) === taken) break;
  }
  const details = outcome.exceptionDetails;
  const { value } = await fetchValue(details?.exception ?? outcome.result);
  if (!details) return { value: value instanceof Promise ? await value : value };
  if (value instanceof SyntaxError && !IN_A_CELL.test(value.stack)) {
    value.stack = `${value}\n    at ${name}:${details.lineNumber + 1}:${details.columnNumber + 1}`;
  }
  throw value;
}

// Reporting the cell's result

function cut(text) {
  current.cut ||= text.length > current.most;
  return text.slice(0, current.most);
}

function describe(raised) {
  try {
    if (!(raised instanceof Error)) throw raised;
    const frames = String(raised.stack ?? raised)
      .split("\n")
      .filter((line) => !(/^\s+at /.test(line) && isOurs(line)))
      .map((line) => line.replace(/(cell-\d+):(\d+):(\d+)/, asWritten));
    return [raised.name, raised.message, frames.join("\n")].map((text) => cut(String(text)));
  } catch {
    const text = cut(Deno.inspect(raised));
    return ["Error", text, `Uncaught ${text}`];
  }
}

const OWN_NAMES = [import.meta.url, fileURLToPath(import.meta.url)];
const isOurs = (line) =>
  OWN_NAMES.some((name) => line.includes(name)) || /\b(ext|node):|evalmachine|\(<anonymous>\)/.test(line);

function asWritten(place, name, line, column) {
  const entry = sourceMaps.get(name)?.findEntry(line - 1, column - 1);
  if (entry?.originalLine === undefined) return place;
  return `${name}:${entry.originalLine + 1}:${entry.originalColumn + 1}`;
}

function show(bundle) {
  const shown = {};
  for (const [kind, data] of Object.entries(bundle)) {
    if (BINARY.includes(kind) && typeof data !== "string") {
      shown[kind] = Buffer.from(data).toString("base64");
    } else shown[kind] = kind.endsWith("json") ? data : String(data);
  }
  const text = JSON.stringify(shown);
  const size = Buffer.byteLength(text);
  if (size > current.room) return void (current.dropped = true);
  current.room -= size;
  current.displays.push(JSON.parse(text));
}

const isRich = (value) => typeof value?.[DISPLAY] === "function";

function display(value, { raw = false } = {}) {
  const bundle = raw ? value : isRich(value) ? value[DISPLAY]() : null;
  if (bundle instanceof Promise) return bundle.then(show);
  show(bundle ?? { "text/plain": Deno.inspect(value) });
}

const rich = (kind, data) => ({ [DISPLAY]: () => ({ [kind]: data }) });
const tag = (kind) => (text, ...values) =>
  rich(kind, typeof text === "string" ? text : String.raw({ raw: text }, ...values));

function image(source) {
  const data = typeof source === "string" ? Deno.readFileSync(source) : source;
  return rich({ 0xff: "image/jpeg", 0x47: "image/gif" }[data[0]] ?? "image/png", data);
}

const formats = { html: tag("text/html"), md: tag("text/markdown"), svg: tag("image/svg+xml") };
Deno.jupyter = { $display: DISPLAY, display, image, ...formats };
globalThis.display = display;

function setVariables(pairs) {
  for (const [name, value] of pairs) {
    value === undefined ? Deno.env.delete(name) : Deno.env.set(name, value);
  }
}

async function answer(request) {
  told.clear();
  const { most, room } = request;
  current = { displays: [], room, most, timers: new Set(), cut: false, dropped: false };
  const { promise: interrupted, reject } = Promise.withResolvers();
  current.interrupt = () => reject(new Interrupted());
  let text = null;
  let error = null;
  const before = Object.keys(request.env).map((name) => [name, Deno.env.get(name)]);
  setVariables(Object.entries(request.env));
  const running = evaluate(request);
  try {
    const { value } = await Promise.race([running, interrupted]);
    if (isRich(value)) await Promise.race([display(value), interrupted]);
    else if (value !== undefined) text = cut(Deno.inspect(value));
  } catch (raised) {
    if (raised instanceof Interrupted) current.timers.forEach((timer) => clearTimeout(timer));
    error = describe(raised);
  }
  current.interrupt = () => {};
  setVariables(before);
  if (current.exiting) return;
  await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  const { displays, cut: isCut, dropped } = current;
  const body = JSON.stringify({ value: text, error, displays, cut: isCut, dropped });
  send(`${request.number} ${error ? 1 : 0} ${body}`);
}

// A promise can't be cancelled, but without its timers an interrupted cell seldom goes on.
for (const name of ["setTimeout", "setInterval"]) {
  globalThis[name] = new Proxy(globalThis[name], {
    apply(schedule, self, [action, ...rest]) {
      if (typeof action !== "function") return schedule(action, ...rest);
      const { timers } = current;
      const timer = schedule(function (...given) {
        if (name === "setTimeout") timers.delete(timer);
        return action.apply(this, given);
      }, ...rest);
      timers.add(timer);
      return timer;
    },
  });
}

// Deno's own traces would call every cell <anonymous>.
Error.prepareStackTrace = (error, frames) => {
  const lines = frames.map((frame) => {
    const cell = frame.getScriptNameOrSourceURL();
    const text = String(frame);
    return /^cell-/.test(cell) ? text.replace(/<anonymous>(?=:\d+:\d+\)?$)/, cell) : text;
  });
  return [Error.prototype.toString.call(error), ...lines].join("\n    at ");
};

// Deno crashes if it exits while the inspector is starting a cell.
const { exit } = Deno;
Deno.exit = (status) => {
  current.exiting = true;
  setTimeout(exit, 0, status);
  throw new Interrupted();
};

// What goes wrong in the background must not take the state with it.
for (const kind of ["error", "unhandledrejection"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    if (!current.exiting) console.error("Uncaught", event.error ?? event.reason);
  });
}
Deno.addSignalListener("SIGINT", () => current.interrupt());

const read = promisify(fs.read);
for (let parts = [], buffer = Buffer.alloc(1 << 16); ; ) {
  const { bytesRead } = await read(REQUESTS, buffer, 0, buffer.length, null);
  if (!bytesRead) exit();
  parts.push(Buffer.from(buffer.subarray(0, bytesRead)));
  if (buffer[bytesRead - 1] !== 10) continue;
  const line = Buffer.concat(parts.splice(0)).toString();
  await answer(JSON.parse(line));
}
